# Tunes a chat model on chosen and rejected answers, with LoRA. Give it --data.path and --init.model.
task: {name: dpo}
init: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
lora: {rank: 16}
dpo: {beta: 0.1, sft_weight: 0.2}
model: {context: 1024}
train: {epochs: 1, batch_size: 1, micro_batch_size: 2}
# Little momentum: with 0.9, half of what a short run learns comes from its first batch.
optim: {name: adamw, lr: 3e-4, betas: [0.3, 0.99]}
schedule: {kind: wsd, warmup_share: 0.03, start: 0.3, decay_share: 0.3, end: 0.1}
eval: {every: 50, windows: 32}
checkpoint: {every: 50}
log: {every: 1}
sample: {every: 0, max_tokens: 100, temperature: 0.7, top_p: 0.9}

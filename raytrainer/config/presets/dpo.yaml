# Tunes a chat model on chosen and rejected answers, with LoRA. Give it --data.path and --init.model.
task: {name: dpo}
init: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
lora: {rank: 16}
dpo: {beta: 0.1, sft_weight: 0.2}
model: {context: 1024}
train: {epochs: 1, batch_size: 1, micro_batch_size: 2}
optim: {name: adamw, lr: 2e-4, betas: [0.9, 0.999]}
schedule: {kind: cosine, warmup_share: 0.1, end: 0.1}
eval: {every: 50, windows: 32}
checkpoint: {every: 50}
log: {every: 1}
sample: {every: 0, max_tokens: 100, temperature: 0.7, top_p: 0.9}

# Trains a LoRA adapter in one pass. Give it --data.path, and --init.model for another than SmolLM2-135M-Instruct.
init: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
lora: {rank: 16}
model: {context: 256, dropout: null}
train: {epochs: 1, batch_size: 2, micro_batch_size: 2}
optim: {name: adamw, lr: 2e-3, betas: [0.9, 0.99]}
schedule: {kind: wsd, warmup_share: 0.03, start: 0.3, decay_share: 0.8, end: 0.05}
eval: {every: 100, windows: 32}
checkpoint: {every: 100}
sample: {every: 100, max_tokens: 100, temperature: 0.7, top_p: 0.9}

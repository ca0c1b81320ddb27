# Trains a LoRA adapter for a pretrained model. Give it --data.path, and --init.model for another model.
init: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
lora: {rank: 16}
model: {context: 256, dropout: 0}
train: {epochs: 1, batch_size: 2}
optim: {name: adamw, lr: 1e-3, betas: [0.9, 0.99]}
schedule: {kind: wsd, warmup_share: 0.05, start: 0.3, decay_share: 0.9, end: 0.05}
eval: {every: 50, windows: 32}
checkpoint: {every: 100}
sample: {every: 0, max_tokens: 100}

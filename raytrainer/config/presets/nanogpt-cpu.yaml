# nanoGPT's published recipe for a CPU. Give it --data.path.
data: {tokenizer: char}
model: {style: classic, layers: 4, heads: 4, width: 128, context: 64, bias: false}
train: {steps: 2000, batch_size: 12}
optim: {name: adamw, lr: 1e-3, betas: [0.9, 0.99], weight_decay: 0.1}
schedule: {kind: cosine, warmup_steps: 100, start: 0.01, end: 0.1}

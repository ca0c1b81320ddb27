# A small GPT-2 that also sees a summary of the block before its window, for a GPU. Give it --data.path.
task: {name: wave}
data: {tokenizer: openai-community/gpt2}
model: {style: classic, layers: 4, heads: 4, width: 128, context: 64, dropout: 0.2, pad_vocab: true}
train: {steps: 20000, batch_size: 2048}
optim: {name: adamw, lr: 3e-4, betas: [0.9, 0.999], weight_decay: 0.01, decay_on: everything}
schedule: {kind: cosine, warmup_steps: 0, end: 1e-4}
clip: {mode: "off"}
eval: {every: 500, windows: 4096}
checkpoint: {every: 500}

# Adapts a pretrained model to your text. Give it --data.path, and --init.model for another than GPT-2.
init: {model: openai-community/gpt2}
model: {context: 256, dropout: null}
train: {steps: 200, batch_size: 8, micro_batch_size: 4}
optim: {name: adamw, lr: 1e-4, weight_decay: 0.01}
schedule: {kind: cosine, warmup_share: 0.05, end: 0.1}
eval: {every: 25, windows: 32}
checkpoint: {every: 100}
sample: {every: 100, max_tokens: 100}

# GPT-2 124M, for GPUs: 10 billion tokens in steps of half a million. Give it --data.path.
data: {tokenizer: openai-community/gpt2, val_fraction: 0.005}
model: {style: classic, layers: 12, heads: 12, width: 768, context: 1024, pad_vocab: true}
train: {tokens: 10e9, batch_size: 512}
optim: {name: adamw, lr: 6e-4, weight_decay: 0.1}
schedule: {kind: cosine, warmup_share: 0.035, end: 0.1}
eval: {every: 500, windows: 4096}
checkpoint: {every: 500}

# The blocks of GPT-2 124M in the modern style, with Muon, value embeddings and a bigram table, for GPUs.
# Give it 3 billion tokens or more as --data.path.
extends: gpt2
model: {style: modern, heads: 6, value_embeddings: 3, ngram_rows: 262144, ngram_length: 2}
train: {tokens: 3e9}
optim: {name: muon, lr: 0.02, momentum: 0.95, other_lr_scale: 0.2, weight_decay: 0.01}
schedule: {kind: wsd, warmup_share: 0.01, end: 0.015}

# The blocks of GPT-2 124M in the modern style, with Muon, for GPUs. Give it --data.path.
extends: gpt2
model: {style: modern, heads: 6}
train: {tokens: 3e9}
optim: {name: muon, lr: 0.02, momentum: 0.95, other_lr_scale: 0.2, weight_decay: 0.01}
schedule: {kind: wsd, warmup_share: 0.01, end: 0.015}

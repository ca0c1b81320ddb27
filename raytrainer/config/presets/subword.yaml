# A small model on 4,096 BPE tokens, in minutes on a CPU. Give it over 3 MB of text as --data.path.
data: {tokenizer: bpe}
model: {layers: 3, width: 192, heads: 3, kv_heads: 1, mlp_ratio: 2}
train: {steps: 290}
optim: {lr: 0.03, other_lr_scale: 0.6, betas: [0.5, 0.99], weight_decay: 0.1}
schedule: {decay_share: 0.9}
eval: {every: 100, windows: 256}

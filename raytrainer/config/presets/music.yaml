# 50 million parameters on windows of three chunks, for GPUs and many hours of music. Give it --data.path.
task: {name: music}
music: {softmax: full}
data: {val_fraction: 0.02}
model: {style: classic, layers: 11, heads: 12, width: 576, context: 6483, mlp: geglu, mlp_ratio: 2}
train: {epochs: 21.31, batch_size: 40}
optim: {name: adamw, lr: 4.2e-4, weight_decay: 0.05}
schedule: {kind: cosine, warmup_steps: 1400}
clip: {mode: adaptive}
panic: {enabled: true}
eval: {every: 200, every_in_warmup: 50, tiers: [[5.09, 100], [4.99, 50]], windows: 512}
checkpoint: {milestone: 2500}
sample: {every: 0, fill_window: true, temperature: 0.96, min_p: 0.0515}

# Learns from an hour of music in minutes on two cores. Give it --data.path.
task: {name: music}
music: {codebook_start: true}
model: {layers: 2, width: 64, heads: 4, context: 255, tied: true}
train: {steps: 1000, batch_size: 8}
optim: {embedding_lr_scale: 0.05}
eval: {every: 250, windows: 128}
sample: {every: 0, temperature: 0.96, min_p: 0.0515}

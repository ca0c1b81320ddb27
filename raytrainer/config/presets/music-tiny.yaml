# Learns from an hour of music in minutes on two cores. Give it --data.path.
task: {name: music}
model: {layers: 2, width: 64, heads: 2, context: 507, tied: true}
train: {steps: 1000, batch_size: 6}
eval: {every: 200, windows: 128}
sample: {every: 0, temperature: 0.96, min_p: 0.0515}

# Coarse codes to fine codes in minutes on two cores. Give it --data.path: audio, or paired .npy streams.
task: {name: fine}
data: {tokenizer: paired, coarse: 4x256, fine: 4x256}
fine: {frames: 8, delay: 1}
model: {layers: 2, width: 96, positions: learned}
train: {steps: 1500, batch_size: 32}
eval: {every: 250, windows: 256}
sample: {every: 0, seconds: 5}

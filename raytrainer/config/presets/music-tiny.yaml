# Learns from an hour of music in about two minutes on two cores. Give it --data.path.
task: {name: music}
music: {codebook_start: true}
model: {layers: 2, width: 64, context: 171, tied: true, dropout: 0.1}
train: {steps: 600, batch_size: 12}
optim: {embedding_lr_scale: 0.08, weight_decay: 0.1}
eval: {every: 200, windows: 256}
# A repeated code is often the likeliest by far, so any cut or cooling freezes the sound into a drone.
sample: {every: 0, temperature: 1}

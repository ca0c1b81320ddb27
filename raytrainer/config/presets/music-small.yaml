# Continues music in time, from an album or more, in minutes on two cores. Give it --data.path.
task: {name: delayed}
data: {tokenizer: "mimi:4", val_fraction: 0.2}
music: {codebook_start: true}
delayed: {code_width: 32, match: true, code_noise: 0.3}
model: {layers: 2, width: 96, context: 375, dropout: 0.1}
# Past this many passes the model learns one album by heart, and does worse on new tracks.
train: {epochs: 7, batch_size: 4}
# The codes' vectors stay as the codec has them: there is too little data to learn better ones.
optim: {embedding_lr_scale: 0.001, weight_decay: 0.1}
eval: {every: 50, windows: 64, patience: 5}
sample: {every: 0, temperature: 0.9, match_guidance: 12}

# Adds 12 of Mimi's codebooks to its first 4, from an album or two and minutes on two cores. Give it --data.path.
task: {name: refine}
data: {tokenizer: paired, coarse: "mimi:4", fine: "mimi:16", val_fraction: 0.2}
# So little data tells how much detail is missing, but hardly which.
refine: {strength: 0.4}
model: {layers: 2, width: 128, context: 32, dropout: 0.1}
train: {steps: 200, batch_size: 12}
# The codes' vectors stay as the codec has them: there is too little data to learn better ones.
optim: {embedding_lr_scale: 0.001, weight_decay: 0.1}
eval: {every: 50, patience: 3}
# Below 1, each frame's draw feeds on the last, and the sound drifts.
sample: {every: 0, temperature: 1}

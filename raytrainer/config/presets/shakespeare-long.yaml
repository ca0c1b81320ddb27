# Reaches the loss of nanogpt-cpu run five times as long, in under a minute. Give it --data.path.
extends: shakespeare
model: {layers: 2, width: 64, heads: 2, ngram_rows: 65536}
train: {steps: 500, batch_size: 32}
optim: {lr: 0.01, embedding_lr_scale: 1}
eval: {every: 250}

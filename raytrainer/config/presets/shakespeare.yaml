# Reaches the loss of nanogpt-cpu on about 1 MB of text in a second or two. Give it --data.path.
data: {tokenizer: char}
model: {layers: 1, width: 32, heads: 1, context: 64, ngram_rows: 32768}
train: {steps: 100, batch_size: 24}
optim: {lr: 0.04, embedding_lr_scale: 2, betas: [0.8, 0.99]}
schedule: {warmup_steps: 0}
eval: {every: 125}

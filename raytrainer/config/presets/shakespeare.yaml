# Reaches the loss of nanogpt-cpu on about 1 MB of text in seconds. Give it --data.path.
data: {tokenizer: char}
model: {layers: 1, width: 32, heads: 1, context: 64, ngram_rows: 4096}
train: {steps: 250, batch_size: 12}
schedule: {warmup_steps: 0}
eval: {every: 125}

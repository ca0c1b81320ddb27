# Coarse codes to fine codes, for a GPU. Give it --data.path: paired .npy streams, or audio.
task: {name: fine}
data: {tokenizer: paired}
model: {style: classic, layers: 12, heads: 12, width: 768, norm: rms, mlp: swiglu, bias: false, tied: false, pad_vocab: true}
train: {steps: 50000, batch_size: 8, micro_batch_size: 8}
optim: {name: adamw, lr: 8e-4, weight_decay: 0.1}
schedule: {kind: cosine, warmup_steps: 500, start: 0, end: 0}
eval: {every: 2000, windows: 2048, train_windows: 2048}
checkpoint: {every: 2000, milestone: 50000}
sample: {every: 10000}

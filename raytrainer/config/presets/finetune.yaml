# Adapts a pretrained model to your chats or text, in one pass. Give it --data.path, and --init.model for another than GPT-2.
init: {model: openai-community/gpt2}
model: {context: 512, dropout: null}
train: {epochs: 1, batch_size: 1, micro_batch_size: 2}
optim: {name: adamw, lr: 8e-5, betas: [0.9, 0.999]}
schedule: {kind: wsd, warmup_share: 0.02, decay_share: 1, end: 0}
eval: {every: 100, windows: 32}
checkpoint: {every: 100}
sample: {every: 100, max_tokens: 100, temperature: 0.7, top_p: 0.9}

# The previous-block summary on a small modern model: under a minute on two cores.
task: {name: wave}
model: {layers: 2, width: 64, context: 64}
train: {steps: 1000, batch_size: 16}
eval: {every: 250, windows: 2048}

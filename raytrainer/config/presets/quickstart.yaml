# A small modern model on bytes: about a minute on two cores.
eval: {every: 200, windows: 256}

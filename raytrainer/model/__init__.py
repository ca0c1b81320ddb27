"""The transformer, its losses and kernels, and the folder in which one is stored."""

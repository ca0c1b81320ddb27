"""The built-in callbacks: validation, early stopping, samples, speed and profiling."""

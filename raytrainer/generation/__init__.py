"""Samplers, the key/value cache, and the one batching engine behind `sample`, the Python API and HTTP."""

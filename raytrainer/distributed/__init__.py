"""Data parallelism (DDP and FSDP), applied to a plain model from outside, and its collectives."""

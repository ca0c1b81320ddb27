"""Train a GPT on your own text or music, on a laptop or a Ray cluster."""

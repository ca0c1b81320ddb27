"""Models coming in and going out: transformers' folders, nanoGPT's files, and the Hugging Face Hub."""

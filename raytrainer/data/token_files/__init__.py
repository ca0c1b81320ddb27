"""Tokens that a user already has: flat .npy shards, and the .bin files of nanoGPT and llm.c."""

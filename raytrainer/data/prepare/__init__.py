"""Turns raw files into shards of tokens."""

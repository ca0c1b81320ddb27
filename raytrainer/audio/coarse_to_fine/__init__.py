"""Turns a coarse code stream into a fine one of the same audio."""

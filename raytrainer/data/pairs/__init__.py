"""Tracks that each have a coarse and a fine code stream."""

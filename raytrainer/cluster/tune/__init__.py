"""Runs sweeps on Ray Tune."""

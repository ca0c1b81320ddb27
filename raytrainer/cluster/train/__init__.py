"""Runs training on Ray Train: the driver's side, the supervisor actor, and the workers."""

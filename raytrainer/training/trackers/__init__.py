"""Trackers: where a run's metrics and samples go. They run in the command's process."""

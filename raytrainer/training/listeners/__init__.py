"""What the command's process does with a run's messages."""

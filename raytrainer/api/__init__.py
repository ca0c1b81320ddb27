"""The functions behind the commands. Each checks all it can, and only then turns to Ray."""

"""The `raytrainer` command, with a module for each family of commands."""

from raytrainer.cli.entry import main

__all__ = ["main"]

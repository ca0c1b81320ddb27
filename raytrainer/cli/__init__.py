"""The `raytrainer` command. Each subcommand is a module with `add_arguments` and `run`."""

from raytrainer.cli.entry import main

__all__ = ["main"]

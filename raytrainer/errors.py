"""The failures that a user sees as one line, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake that the user can mend. The message names the key or file, and the remedy."""

    exit_status = 2


class RunFailed(Exception):
    """A run that started and could not go on. Its checkpoints are whole."""

    exit_status = 1


class Diverged(RunFailed):
    """A run whose loss went wrong, and that no rollback healed."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of a message that offers the known name nearest to `name`."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f"; did you mean {nearest[0]}?" if nearest else ""

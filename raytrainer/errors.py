"""The failures that a user sees as one line, without a traceback."""

import difflib
import functools
import logging
from collections.abc import Iterable

from raytrainer.stdio import one_line, printable


class UserError(Exception):
    """A mistake that the user can mend. The message names the key or file, and the remedy."""

    exit_status = 2

    def __str__(self) -> str:
        return one_line(super().__str__())  # it may quote a file's name or content


class RunFailed(Exception):
    """A run that started and could not go on. Its checkpoints are whole."""

    exit_status = 1

    def __str__(self) -> str:
        return printable(super().__str__())


class Diverged(RunFailed):
    """A run whose loss went wrong, and that no rollback healed."""


@functools.lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    """Log a warning that every request or turn would otherwise repeat."""
    logging.getLogger(__name__).warning(message)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of a message that offers the known name nearest to `name`."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f"; did you mean {nearest[0]}?" if nearest else ""

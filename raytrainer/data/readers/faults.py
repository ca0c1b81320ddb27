"""What can be wrong with a file, and the limits past which one is refused."""

from raytrainer.errors import UserError

RECORD_CHARACTERS = 2**26
NESTING = 100
EXPANSION = 200
"""How many times its stored size a file may grow, beyond `FREE_EXPANSION` bytes."""
FREE_EXPANSION = 2**26


class UnreadableFile(UserError):
    """A whole file that cannot be read. In a folder it may be skipped, and `reason` then says why."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class Undecodable(UnreadableFile):
    """Another encoding may read it."""


class NoText(UserError):
    """Records, or something like them, in which no column is the obvious one."""


class BadRecord(UserError):
    """Its message names the file and the line."""


def too_long(where: str) -> BadRecord:
    return BadRecord(
        f"{where}: the record is longer than {RECORD_CHARACTERS:,} characters; "
        "check its quotes and brackets, or split it"
    )


def check_expansion(file: object, stored: int, expanded: int) -> None:
    if expanded > FREE_EXPANSION + EXPANSION * stored:
        raise UserError(
            f"{file} expands to more than {EXPANSION} times its size, which real text does not; "
            "if you trust it, unpack it first"
        )

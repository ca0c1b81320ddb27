"""Single files that a user names, by path or by URI."""

import os
from pathlib import Path

from raytrainer.errors import UserError
from raytrainer.storage.folder import Folder, is_uri


def write_file(file: str | os.PathLike[str], content: bytes) -> None:
    folder, name = Folder.locate(file)
    try:
        folder.write(name, content)
    except OSError as error:
        raise UserError(f"cannot write {file} ({error.strerror}); choose another place") from None


def local_file(file: str | os.PathLike[str]) -> Path:
    """A path as it was given, or the local copy of what a URI names."""
    if not is_uri(file):
        return Path(file).expanduser()
    folder, name = Folder.locate(file)
    if not folder.has(name):
        raise UserError(f"{file} does not exist; check the URI")
    return folder.local_copy(name)

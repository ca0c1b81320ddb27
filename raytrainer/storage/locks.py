"""One command at a time in a run's or a sweep's folder."""

import contextlib
from collections.abc import Iterator

from raytrainer.errors import UserError
from raytrainer.storage.folder import Folder
from raytrainer.storage.formats import Format


@contextlib.contextmanager
def lock_folder(folder: Folder, kind: Format, lock: str, doing: str) -> Iterator[None]:
    """The folder is new, empty, or of this kind. A command that is refused leaves nothing behind."""
    if folder.names() and not (folder.has(kind.file) or folder.has(lock)):
        raise UserError(f"{folder} holds other files; choose a new or empty run.dir")
    existed = folder.exists()
    folder.require_writable("run.dir")
    try:
        with locked(folder, lock, doing, wait_s=1):
            yield
    finally:
        if folder.names() in ([], [lock]) and not folder.is_locked(lock):
            folder.remove(lock) if existed else folder.parent.remove(folder.name)


@contextlib.contextmanager
def locked(folder: Folder, lock: str, doing: str, wait_s: float) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(folder.lock(lock, wait_s))
        except TimeoutError:
            raise UserError(
                f"another process is {doing} {folder}; stop it, or choose another run.dir"
            ) from None
        yield

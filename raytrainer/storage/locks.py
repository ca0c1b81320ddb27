"""One command at a time in a run's or a sweep's folder."""

import contextlib
from collections.abc import Iterator

from raytrainer.errors import UserError
from raytrainer.storage.folder import Folder, explaining_full_disk


@contextlib.contextmanager
def lock_folder(folder: Folder, lock: str, doing: str, is_ours: bool) -> Iterator[None]:
    """Lock a folder that is new, empty or ours. A command that is refused leaves nothing behind."""
    if folder.names() and not (is_ours or folder.has(lock)):
        raise UserError(f"{folder} holds other files; choose a new or empty run.dir")
    existed = folder.exists()
    folder.require_writable("run.dir")
    try:
        with explaining_full_disk(folder), locked(folder, lock, doing, wait_s=1):
            yield
    finally:
        if folder.names() in ([], [lock]) and not folder.is_locked(lock):
            folder.remove(lock) if existed else folder.parent.remove(folder.name)


@contextlib.contextmanager
def locked(folder: Folder, lock: str, doing: str, wait_s: float) -> Iterator[None]:
    """Hold a lock, or refuse once another process has held it for `wait_s` seconds."""
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(folder.lock(lock, wait_s))
        except TimeoutError:
            raise UserError(
                f"another process is {doing} {folder}; stop it, or choose another run.dir"
            ) from None
        yield

"""One writer at a time in a folder. The lock is the kernel's, so it dies with its process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bcdl.errors import BcdlError
from bcdl.runs.terminal import shown


@contextmanager
def locked(folder: Path, writer: str, wait: float = 0) -> Iterator[None]:
    """Writers of different names write different files, and do not keep each other out."""
    if not (folder.is_dir() and os.access(folder, os.W_OK)):  # there is nothing to guard
        yield
        return
    from filelock import FileLock, Timeout  # slow to import, and `bcdl predict` takes no lock

    path = folder / f".{writer}.lock"
    lock = FileLock(path)
    try:
        lock.acquire(wait)
    except Timeout as error:
        raise BcdlError(
            f"Another {writer} is still running in {shown(folder)}. "
            "Wait for it or stop it, or work in another folder with out=DIR."
        ) from error
    try:
        yield
    finally:
        with suppress(OSError):  # while it is held, as afterwards it may be somebody else's
            path.unlink()
        lock.release()

"""Replacing a folder's results only once their successors are whole.

The successors are made in a hidden *draft* folder inside it. One rename marks the draft as ready,
and then its files move into place. Whoever opens the folder next completes a move that was cut off.
"""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bcdl.errors import BcdlError, require
from bcdl.runs.terminal import shown

_DRAFT = re.compile(r"\.next-(\w+)-(\d+)")
_GONE = ".gone"  # an empty NAME.gone in a draft says that NAME goes without a successor
_MOVE_SECONDS = 30  # how long a reader waits for a move that is under way


@contextmanager
def locked(folder: Path, writer: str, wait: float = 0) -> Iterator[None]:
    """One writer of each name at a time. The lock is the kernel's, so it dies with its process."""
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


@contextmanager
def claimed(folder: Path, writer: str = "job", wait: float = 0) -> Iterator[None]:
    """Locks `folder` for writing. A ready draft moves in, both before and after."""
    with locked(folder, writer, wait):
        _move_in(folder, writer)
        try:
            yield
        finally:
            _move_in(folder, writer)


def drafts(folder: Path, kind: str | None = None) -> list[Path]:
    """Those of one command, or of all, oldest first."""
    matches = (_DRAFT.fullmatch(path.name) for path in folder.glob(".next-*"))
    found = sorted((int(m[2]), m[0]) for m in matches if m and kind in (None, m[1]))
    return [folder / name for _, name in found]


def new_draft(folder: Path, kind: str) -> Path:
    """Earlier drafts stay until one succeeds, so that a mistyped command costs nothing."""
    last = max((int(path.name.rpartition("-")[2]) for path in drafts(folder)), default=0)
    draft = folder / f".next-{kind}-{last + 1}"
    draft.mkdir()
    return draft


def is_draft(folder: Path) -> bool:
    return bool(_DRAFT.fullmatch(folder.name))


def final_place(path: Path) -> Path:
    """Where `path` will be once every draft around it has moved in."""
    return Path(*(part for part in path.parts if not _DRAFT.fullmatch(part)))


def files_in(folders: Iterable[Path]) -> list[Path]:
    return [path for folder in folders for path in sorted(folder.rglob("*")) if not path.is_dir()]


def publish(draft: Path, earlier: Iterable[Path], writer: str = "job") -> None:
    """Puts the draft's files in place of `earlier`. The caller has claimed the folder."""
    folder = draft.parent
    for path in earlier:
        successor = draft / path.relative_to(folder)
        if not (path.is_relative_to(draft) or successor.exists()):
            successor.parent.mkdir(parents=True, exist_ok=True)
            successor.with_name(path.name + _GONE).touch()
    draft.rename(folder / f".{writer}.ready")
    _move_in(folder, writer)


@contextmanager
def drafted(folder: Path, writer: str, earlier: Iterable[Path] = ()) -> Iterator[Path]:
    """A draft for files that are quickly made again: published if all goes well, else dropped."""
    with claimed(folder, writer):
        try:
            draft = new_draft(folder, writer)
            yield draft
            publish(draft, earlier, writer)
        finally:
            for left in drafts(folder, writer):
                shutil.rmtree(left, ignore_errors=True)


def settle(folder: Path) -> None:
    """Call before reading a job's folder, which may be a sweep's too. As a rule it does nothing."""
    for place in (folder.parent, folder):
        if (place / ".job.ready").exists():
            with claimed(place, wait=_MOVE_SECONDS):
                pass


def settle_below(folder: Path) -> None:
    for ready in [folder / ".job.ready", *folder.rglob(".job.ready")]:
        settle(ready.parent)


def _move_in(folder: Path, writer: str) -> None:
    """Each step can be repeated, so this may be cut off anywhere."""
    ready = folder / f".{writer}.ready"
    if not ready.exists():
        return
    for path in files_in([ready]):
        place = path.relative_to(ready)
        require(  # the folder may be a stranger's
            all(
                end.parent.resolve().is_relative_to(folder.resolve())
                for end in (path, folder / place)
            ),
            f"Cannot move {shown(path)} through a link. Put a real folder in its place.",
        )
        if path.suffix == _GONE:
            (folder / place.with_suffix("")).unlink(missing_ok=True)
            for parent in place.parents[:-1]:
                with suppress(OSError):  # it goes only if it is empty
                    (folder / parent).rmdir()
        else:
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            path.replace(folder / place)
    shutil.rmtree(ready)

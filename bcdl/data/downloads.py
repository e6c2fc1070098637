"""Fashion-MNIST, KMNIST and CIFAR-10, through torchvision."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock
from torchvision import datasets
from torchvision.datasets.utils import download_and_extract_archive

from bcdl.data.dataset import Dataset
from bcdl.data.labels import Targets
from bcdl.data.splits import assemble, divide
from bcdl.errors import BcdlError
from bcdl.graph.program import Layout, Signature
from bcdl.tasks.task import Task

_TIMEOUT_SECONDS = 30
# What torchvision raises for a file that is missing, cut short or not what its name says.
_UNREADABLE = (OSError, RuntimeError, ValueError, EOFError, AssertionError, KeyError)


class _Source(NamedTuple):
    reader: Any
    folder: Path  # where the archives belong
    archives: dict[str, str]  # the MD5 of each, by its address


def fashion_mnist(root: str | Path, val_size: float = 5000, limit: int | None = None) -> Dataset:
    return _load(_like_mnist(datasets.FashionMNIST, root), root, "grey", val_size, limit)


def kmnist(root: str | Path, val_size: float = 5000, limit: int | None = None) -> Dataset:
    return _load(_like_mnist(datasets.KMNIST, root), root, "grey", val_size, limit)


def cifar10(root: str | Path, val_size: float = 5000, limit: int | None = None) -> Dataset:
    reader = datasets.CIFAR10
    source = _Source(reader, Path(root).expanduser(), {reader.url: reader.tgz_md5})
    return _load(source, root, "channels_last", val_size, limit)


def _like_mnist(reader: Any, root: str | Path) -> _Source:
    archives = {reader.mirrors[0] + name: md5 for name, md5 in reader.resources}
    return _Source(reader, Path(root).expanduser() / reader.__name__ / "raw", archives)


def _load(
    source: _Source, root: str | Path, layout: Layout, val_size: float, limit: int | None
) -> Dataset:
    root = Path(root).expanduser()
    parts = _read(source, root) or _fetch(source, root)
    inputs = {split: np.ascontiguousarray(part.data) for split, part in parts.items()}
    labels = {split: np.asarray(part.targets) for split, part in parts.items()}
    names = tuple(parts["train"].classes)
    targets = Targets(labels, Task(names=names), len(names))
    signature = Signature(inputs["train"].shape[1:], layout, True)
    return assemble(inputs, targets, signature, divide(targets, val_size, evenly=False), limit)


def _read(source: _Source, root: Path) -> dict[str, Any]:
    """Both splits, or nothing if a file is missing or damaged."""
    try:
        return {split: source.reader(root, train=split == "train") for split in ("train", "test")}
    except _UNREADABLE:
        return {}


def _fetch(source: _Source, root: Path) -> dict[str, Any]:
    """Unlike `download=True`, this has a timeout, repairs files, and runs once in a sweep."""
    try:
        source.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(source.folder / ".download.lock"), _timeout():
            if parts := _read(source, root):  # another job held the lock, and did the work
                return parts
            for address, md5 in source.archives.items():
                download_and_extract_archive(address, source.folder, md5=md5)
            if parts := _read(source, root):
                return parts
            raise RuntimeError("the unpacked files cannot be read")
    except (*_UNREADABLE, HTTPException) as error:
        raise BcdlError(
            f"{source.reader.__name__} is missing or damaged under {root}, and fetching it "
            f"failed: {error}. Set data.root to a folder that has it, or put these files, still "
            f"packed, in {source.folder}:\n  " + "\n  ".join(source.archives)
        ) from error


@contextmanager
def _timeout() -> Iterator[None]:
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT_SECONDS)
    try:
        yield
    finally:
        socket.setdefaulttimeout(before)

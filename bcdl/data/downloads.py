"""Fashion-MNIST, KMNIST and CIFAR-10, through torchvision."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from torchvision import datasets
from torchvision.datasets.utils import download_and_extract_archive

from bcdl.data.dataset import Dataset
from bcdl.data.labels import Targets
from bcdl.data.splits import assemble, divide
from bcdl.errors import BcdlError
from bcdl.graph.program import Signature
from bcdl.tasks.task import Task

_TIMEOUT_SECONDS = 30
# What torchvision raises for a file that is missing, cut short or not what its name says.
_UNREADABLE = (OSError, RuntimeError, ValueError, EOFError, AssertionError, KeyError)


def fashion_mnist(root: str | Path, val_size: float = 5000, limit: int | None = None) -> Dataset:
    return _load(datasets.FashionMNIST, Path(root).expanduser(), val_size, limit)


def kmnist(root: str | Path, val_size: float = 5000, limit: int | None = None) -> Dataset:
    return _load(datasets.KMNIST, Path(root).expanduser(), val_size, limit)


def cifar10(root: str | Path, val_size: float = 5000, limit: int | None = None) -> Dataset:
    return _load(datasets.CIFAR10, Path(root).expanduser(), val_size, limit)


def _load(reader: Any, root: Path, val_size: float, limit: int | None) -> Dataset:
    try:
        parts = _read(reader, root)
    except _UNREADABLE:
        parts = _fetch(reader, root)
    inputs = {split: np.ascontiguousarray(part.data) for split, part in parts.items()}
    labels = {split: np.asarray(part.targets) for split, part in parts.items()}
    names, shape = tuple(parts["train"].classes), inputs["train"].shape[1:]
    targets = Targets(labels, Task(names=names), len(names))
    signature = Signature(shape, "grey" if len(shape) == 2 else "channels_last", pixels=True)
    return assemble(inputs, targets, signature, divide(targets, val_size), limit)


def _read(reader: Any, root: Path) -> dict[str, Any]:
    return {split: reader(root, train=split == "train") for split in ("train", "test")}


def _fetch(reader: Any, root: Path) -> dict[str, Any]:
    """Unlike `download=True`, this has a timeout, repairs files, and runs once in a sweep."""
    if reader is datasets.CIFAR10:
        folder, archives = root, {reader.url: reader.tgz_md5}
    else:
        folder = root / reader.__name__ / "raw"
        archives = {reader.mirrors[0] + name: md5 for name, md5 in reader.resources}
    try:
        with FileLock(folder / ".download.lock"), _timeout():
            with suppress(*_UNREADABLE):  # another job may have held the lock, and done the work
                return _read(reader, root)
            for address, md5 in archives.items():
                download_and_extract_archive(address, folder, md5=md5)
            return _read(reader, root)
    except (*_UNREADABLE, HTTPException) as error:
        raise BcdlError(
            f"{reader.__name__} is missing or damaged under {root}, and fetching it failed: "
            f"{error}. Set data.root to a folder that has it, or put these files, still packed, "
            f"in {folder}:\n  " + "\n  ".join(archives)
        ) from error


@contextmanager
def _timeout() -> Iterator[None]:
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT_SECONDS)
    try:
        yield
    finally:
        socket.setdefaulttimeout(before)

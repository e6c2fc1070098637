"""A user's images, with one folder for each class."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from bcdl.data.arrays import allocate
from bcdl.data.dataset import Dataset
from bcdl.data.images import entries, find_images, measure, read_image
from bcdl.data.labels import number_classes
from bcdl.data.splits import assemble
from bcdl.errors import BcdlError, require
from bcdl.graph.program import Signature
from bcdl.tasks.task import Task

_SPLITS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
_LONGEST_DEFAULT_SIDE = 64

Folders = dict[Path, list[Path]]  # the images in each


def load(
    path: str | Path | None,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    val_size: float = 0.1,
    test_size: float = 0.1,
    limit: int | None = None,
) -> Dataset:
    if path is None:
        raise BcdlError("data=image_folder needs a folder. Add data.path=FOLDER.")
    root = Path(path).expanduser()
    require(root.is_dir(), f"There is no folder {root}. Set data.path to a folder of classes.")
    files, labels = {}, {}
    for split, folders in _splits(root).items():
        files[split] = [file for images in folders.values() for file in images]
        labels[split] = np.repeat([*map(_class_name, folders)], [*map(len, folders.values())])
    classes = number_classes(labels)
    shape = _shape(files["train"], size, channels)
    if shape[2] == 1:
        signature = Signature(shape[:2], "grey", True)
    else:
        signature = Signature(shape, "channels_last", True)
    inputs = {}
    for split, paths in files.items():
        inputs[split] = allocate((len(paths), *signature.shape), np.uint8)
        for row, file in enumerate(tqdm(paths, f"Reading {split}", leave=False, disable=None)):
            inputs[split][row] = read_image(file, *shape).reshape(signature.shape)
    return assemble(
        inputs,
        classes.targets,
        signature,
        Task(names=classes.names),
        classes.total,
        val_size=val_size,
        test_size=test_size,
        by_class=True,
        limit=limit,
    )


def _splits(root: Path) -> dict[str, Folders]:
    """The class folders of each ready-made split, or else all of them as "train"."""
    top = _with_images(root)
    require(top, f"{root} has no folders of images. Put each class in its own: cat/1.jpg, ...")
    named = {s: f for s, names in _SPLITS.items() for f in top if f.name.lower() in names}
    # A folder "train" without classes of its own is a class: the kind that runs on rails.
    if "train" not in named or not _with_images(named["train"]):
        only = next(iter(top))
        require(
            len(top) > 1,
            f"{root} has images in one folder only, {only.name}. Training needs two or more "
            f"classes. If they are inside that folder, use data.path={only}.",
        )
        require(
            len(named) < len(top),
            f"{root} is split into {' and '.join(named)}, but has no train folder with a folder "
            "for each class. Lay it out as train/cat/1.jpg, test/cat/2.jpg, ...",
        )
        return {"train": top}
    require(
        len(named) > 1 or len(top) == 1,
        f"{named['train']} could be a class beside the other folders, or the training split. "
        f"Rename it if it is a class. Otherwise use data.path={named['train']}.",
    )
    splits = {split: _with_images(folder) for split, folder in named.items()}
    for split, folders in splits.items():
        require(
            folders,
            f"The images in {named[split]} are in no class folders, so they have no labels. "
            f"Sort them, or use data.path={named['train']} to hold a part of that out instead.",
        )
    return splits


def _with_images(parent: Path) -> Folders:
    found = {folder: find_images(folder) for folder in entries(parent) if folder.is_dir()}
    return {folder: images for folder, images in found.items() if images}


def _class_name(folder: Path) -> str:
    """Valid Unicode, and composed: macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", os.fsencode(folder.name).decode(errors="backslashreplace"))


def _shape(
    paths: list[Path], size: int | Sequence[int] | None, channels: int | None
) -> tuple[int, int, int]:
    """Height, width and channels: as given, or else as the training images suggest."""
    require(channels in (None, 1, 3), f"data.channels={channels} must be 1, 3 or null.")
    sides = list(size) if isinstance(size, Sequence) else [size, size]
    require(
        size is None or (len(sides) == 2 and all(isinstance(n, int) and n > 0 for n in sides)),
        f"data.size={size} must be a number of pixels, or [height,width], or null.",
    )
    height, width = sides
    if height and width and channels:
        return height, width, channels
    measured = np.array([measure(path) for path in paths])
    usual = np.quantile(measured[:, :2], 0.5, axis=0, method="lower")
    usual = np.rint(usual * min(1, _LONGEST_DEFAULT_SIDE / usual.max())).clip(1)
    return height or int(usual[0]), width or int(usual[1]), channels or int(measured[:, 2].max())

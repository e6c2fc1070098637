"""Which of a user's folders are splits, and which are classes."""

import os
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bcdl.data.columns import Warn
from bcdl.data.images import entries
from bcdl.data.splits import SPLIT_NAMES
from bcdl.data.wording import listed, words
from bcdl.errors import require

Finder = Callable[[Path], list[Path]]  # the examples in a folder, at any depth
Folders = dict[Path, list[Path]]  # the examples in each


def class_folders(
    root: Path, find: Finder, things: str, suffix: str, warn: Warn
) -> tuple[dict[str, list[Path]], dict[str, np.ndarray]]:
    """For each ready-made split, or else for all as "train", the files and a column of classes."""
    top = _inside(root, find)
    layout = f"cat/1.{suffix}"
    require(top, f"{root} has no folders of {things}. Put each class in its own: {layout}, ...")
    named = _split_folders(list(top), find)
    # A folder "train" without classes of its own is a class: the kind that runs on rails.
    if "train" not in named or not _inside(named["train"], find):
        only = next(iter(top))
        require(
            len(top) > 1,
            f"{root} has {things} in one folder only, {only.name}. Training needs two or more "
            f"classes. If they are inside that folder, use data.path={only}.",
        )
        require(
            len(named) < len(top),
            f"{root} is split into {listed(folder.name for folder in top)}, but has no train "
            f"folder with a folder for each class. Lay it out as train/{layout}, test/{layout}.",
        )
        if shared := _shared(list(top), find):
            warn(
                f"The classes are {listed(folder.name for folder in top)}, though each holds "
                f"{listed(sorted(shared))}. If they are splits, call them train, val and test."
            )
        splits = {"train": top}
    else:
        require(
            len(named) > 1 or len(top) == 1,
            f"{named['train']} could be a class beside the other folders, or the training split. "
            "Rename it if it is a class. Otherwise call the other splits val and test, or use "
            f"data.path={named['train']}.",
        )
        splits = {split: _inside(folder, find) for split, folder in named.items()}
        if unused := [folder.name for folder in top if folder not in named.values()]:
            warn(f"These folders are not train, val or test, and are left out: {listed(unused)}.")
    files, labels = {}, {}
    for split, folders in splits.items():
        require(
            folders,
            f"The {things} in {named.get(split)} are in no class folders, so they have no labels. "
            f"Sort them, or use data.path={named.get('train')} to hold a part of that out instead.",
        )
        files[split] = [file for found in folders.values() for file in found]
        classes = np.repeat([*map(_class_name, folders)], [*map(len, folders.values())])
        labels[split] = classes[:, None]
    return files, labels


def _split_folders(top: list[Path], find: Finder) -> dict[str, Path]:
    exact = {s: f for s, names in SPLIT_NAMES.items() for f in top if f.name.lower() in names}
    if "train" in exact and len(exact) > 1:
        return exact
    loose = {split: [f for f in top if _mentions(f, names)] for split, names in SPLIT_NAMES.items()}
    # Beside other classes, train_station and test_tube are classes too.
    everything = {folder for folders in loose.values() for folder in folders} == {*top}
    pairs = ([train, other] for train in loose["train"] for other in top if other != train)
    if not everything and not any(_shared(pair, find) for pair in pairs):
        return exact
    if sum(map(bool, loose.values())) == 1 and not _shared(top, find):  # steam_train, toy_train
        return exact
    for split, folders in loose.items():
        require(
            len(folders) < 2,
            f"Each of {listed(folders)} could be the {split} split. Merge or rename them.",
        )
    return {split: folders[0] for split, folders in loose.items() if folders}


def _mentions(folder: Path, names: tuple[str, ...]) -> bool:
    """As training_set, seg_train, TrainData and train2017 do."""
    return any(re.sub("(set|data|dataset|images)$", "", w) in names for w in words(folder.name))


def _shared(folders: list[Path], find: Finder) -> set[str]:
    """The names of the folders that each of these holds."""
    return set.intersection(*({inner.name for inner in _inside(f, find)} for f in folders))


def _inside(parent: Path, find: Finder) -> Folders:
    found = {folder: find(folder) for folder in entries(parent) if folder.is_dir()}
    return {folder: files for folder, files in found.items() if files}


def _class_name(folder: Path) -> str:
    """Valid Unicode, and composed: macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", os.fsencode(folder.name).decode(errors="backslashreplace"))

"""Data sets of one file for each example: which folders are splits, and which are classes."""

import os
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from bcdl.data.arrays import allocate
from bcdl.data.columns import Warn
from bcdl.data.holding_out import by_groups
from bcdl.data.images import entries
from bcdl.data.labels import Targets, read_targets
from bcdl.data.splits import SPLIT_NAMES, Arrays, divide
from bcdl.data.wording import listed, words
from bcdl.errors import BcdlError, require
from bcdl.tasks import Kind

Finder = Callable[[Path], list[Path]]  # the examples in a folder, at any depth
Folders = dict[Path, list[Path]]  # the examples in each


class LabelledFiles(NamedTuple):
    files: dict[str, list[Path]]  # by the split whose folder holds them
    targets: Targets
    groups: Arrays
    notes: list[str]

    def divide(self, val_size: float, test_size: float) -> dict[str, np.ndarray]:
        return divide(self.targets, val_size, test_size, by_groups(self.targets, self.groups))

    def decode(
        self, read: Callable[[Path], np.ndarray], shape: tuple[int, ...], dtype: str
    ) -> Arrays:
        inputs = {}
        for split, paths in self.files.items():
            inputs[split] = allocate((len(paths), *shape), dtype)
            for row, file in enumerate(tqdm(paths, f"Reading {split}", leave=False, disable=None)):
                inputs[split][row] = read(file).reshape(shape)
        return inputs


def labelled_files(
    path: str | Path | None, find: Finder, things: str, group: str | None, task: Kind | None
) -> LabelledFiles:
    """`things` names the files in messages."""
    if path is None or not (root := Path(path).expanduser()).is_dir():
        raise BcdlError(f"There is no folder {path or 'given'}. Set data.path=FOLDER, of classes.")
    require(
        task not in ("regression", "multilabel"),
        f"A folder gives its {things} one class each. For task={task}, use data=npz.",
    )
    files, labels, notes = {}, {}, list[str]()
    for split, folders in _classes(root, find, things, notes.append).items():
        files[split] = [file for found in folders.values() for file in found]
        classes = np.repeat([*map(_class_name, folders)], [*map(len, folders.values())])
        labels[split] = classes[:, None]
    targets = read_targets(labels, task, lambda split, row: str(files[split][row]))
    groups = {split: _groups(group, paths) for split, paths in files.items() if group}
    return LabelledFiles(files, targets, groups, notes)


def _classes(root: Path, find: Finder, things: str, warn: Warn) -> dict[str, Folders]:
    """The class folders of each ready-made split, or else all as "train"."""
    top = _inside(root, find)
    require(top, f"{root} has no folders of {things}. Put each class in its own: cat/, dog/, ...")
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
            "folder with a folder for each class. Lay it out as train/cat/, test/cat/, ...",
        )
        if shared := _shared(list(top), find):
            warn(
                f"The classes are {listed(folder.name for folder in top)}, though each holds "
                f"{listed(sorted(shared))}. If they are splits, call them train, val and test."
            )
        return {"train": top}
    require(
        len(named) > 1 or len(top) == 1,
        f"{named['train']} could be a class beside the other folders, or the training split. "
        "Rename it if it is a class. Otherwise call the other splits val and test, or use "
        f"data.path={named['train']}.",
    )
    if unused := [folder.name for folder in top if folder not in named.values()]:
        warn(f"These folders are not train, val or test, and are left out: {listed(unused)}.")
    splits = {split: _inside(folder, find) for split, folder in named.items()}
    for split, folders in splits.items():
        require(
            folders,
            f"The {things} in {named[split]} are in no class folders, so they have no labels. "
            f"Sort them, or use data.path={named['train']} to hold a part of that out instead.",
        )
    return splits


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


def _groups(pattern: str, files: list[Path]) -> np.ndarray:
    """What the pattern's first brackets match in each file's name, or else all that it matches."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise BcdlError(f"data.group={pattern} is no regular expression: {error}.") from error
    groups = []
    for file in files:
        match = compiled.search(file.name)
        groups.append(match and match[min(1, compiled.groups)])
        require(
            groups[-1],
            f"data.group={pattern} finds no group in the name of {file}. Give a regular expression "
            "that fits every name, such as ^[^_]+ for all before the first underscore.",
        )
    return np.array(groups)

"""What data sets of one file for each example share: their classes, groups and splits."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from bcdl.data import splits
from bcdl.data.dataset import Dataset
from bcdl.data.folders import Finder, class_folders
from bcdl.data.groups import groups_in_names
from bcdl.data.labels import Targets, read_targets
from bcdl.data.splits import Arrays
from bcdl.errors import BcdlError, require
from bcdl.graph.program import Signature
from bcdl.tasks import Kind


@dataclass(frozen=True)
class LabelledFiles:
    files: dict[str, list[Path]]  # by the split whose folder holds them
    targets: Targets
    groups: Arrays
    notes: list[str]

    @classmethod
    def under(
        cls,
        path: str | Path | None,
        data: str,
        find: Finder,
        things: str,
        suffix: str,
        group: str | None,
        task: Kind | None,
    ) -> Self:
        """`data`, `things` and `suffix` name the data set and its files in messages."""
        if path is None:
            raise BcdlError(f"data={data} needs a folder. Add data.path=FOLDER.")
        root = Path(path).expanduser()
        require(root.is_dir(), f"There is no folder {root}. Set data.path to a folder of classes.")
        notes: list[str] = []
        files, labels = class_folders(root, find, things, suffix, notes.append)
        require(
            task not in ("regression", "multilabel"),
            f"A folder gives each {things[:-1]} one class. For task={task}, use data=npz.",
        )
        targets = read_targets(labels, task, lambda split, row: str(files[split][row]))
        groups = {split: groups_in_names(group, paths) for split, paths in files.items() if group}
        return cls(files, targets, groups, notes)

    def divide(self, val_size: float, test_size: float) -> dict[str, np.ndarray]:
        return splits.divide(self.targets, val_size, test_size, groups=self.groups)

    def assemble(
        self, inputs: Arrays, signature: Signature, rows: Arrays, limit: int | None
    ) -> Dataset:
        return splits.assemble(
            inputs, self.targets, signature, rows, limit, groups=self.groups, notes=(*self.notes,)
        )

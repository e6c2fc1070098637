"""Keeping what a model has seen out of the splits that it is measured on.

A job notes each example's split in splits.npz, by a hash of its values. Later jobs thus know it
again after rows were added or reordered, or data keys changed.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import numpy as np
import torch

from bcdl.data.dataset import Dataset
from bcdl.data.examples import Examples
from bcdl.errors import BcdlError, require
from bcdl.runs.config.configs import read_config
from bcdl.runs.config.schema import Config
from bcdl.runs.store.folders import SPLITS
from bcdl.runs.store.records import JobRecord, TrainRecord, write_arrays
from bcdl.runs.store.sources import maker_of
from bcdl.runs.terminal import shown

Seen = dict[int, int]  # from an example's hash to its split: 0 for train, 1 for val and 2 for test
Load = Callable[[Config], Dataset]

_NAMES = ("train", "val", "test")
_MOVE_NOTHING = ("path", "root", "standardise", "limit")  # between the splits


def seen_by(sources: list[str | None], config: Config, dataset: Dataset, load: Load) -> Seen:
    """What the jobs that made these runs and files did with each example."""
    made = (_config_of(Path(source)) for source in sources if source)
    return _strictest(*(_seen(stored, config, dataset, load) for stored in made if stored))


def kept_apart(dataset: Dataset, seen: Seen, config: Config) -> Dataset:
    """`dataset`, unless it holds out what was used before. Then each known example goes back to
    the split that it had, or is left out if it comes from another split's file."""
    if not seen:
        return dataset
    splits = (dataset.train, dataset.val, dataset.test)
    before = [np.array([seen.get(key, n) for key in _hashes(splits[n])]) for n in range(3)]
    leaks = sum(int((was < n).sum()) for n, was in enumerate(before))
    if not leaks:
        return dataset
    cause = (
        f"{leaks:,} examples of this data's validation and test sets were used to make the model"
    )
    remedy = "Give the data and the data keys that it was made with, or train again on this data."
    require(not config.data.get("group"), f"{cause}, so their groups are not new to it. {remedy}")
    parts = {}
    for n, (name, split) in enumerate(zip(_NAMES, splits, strict=True)):
        sharing = (
            pair for pair in zip(splits, before, strict=True) if pair[0].inputs is split.inputs
        )
        rows = [other.rows[torch.from_numpy(was == n)] for other, was in sharing]
        parts[name] = replace(split, rows=torch.cat(rows).sort().values)
        require(len(parts[name]), f"{cause}, and no {name} example is left. {remedy}")
    sizes = ", ".join(f"{len(part):,} {name}" for name, part in parts.items())
    print(f"Note: {cause}. So every example keeps the split that it had then: {sizes}.")
    return replace(dataset, train=parts["train"], val=parts["val"], test=parts["test"])


def write_splits(path: Path, dataset: Dataset, seen: Seen) -> None:
    pairs = np.array([*_strictest(seen, _splits_of(dataset)).items()], np.int64).reshape(-1, 2)
    write_arrays(path, hashes=pairs[:, 0], splits=pairs[:, 1].astype(np.uint8))


def read_splits(path: Path) -> Seen:
    try:
        with path.open("rb") as file, np.load(file) as stored:
            return dict(zip(stored["hashes"].tolist(), stored["splits"].tolist(), strict=True))
    except Exception as error:  # a damaged archive can raise nearly anything
        raise BcdlError(f"{shown(path)} is damaged. Restore it, or delete it.") from error


def _config_of(source: Path) -> Path | None:
    """None for weights that were made elsewhere."""
    if source.suffix == ".bcdl":
        return maker_of(source)
    return source / "config.yaml" if (source / "train.json").is_file() else None


def _seen(stored: Path, config: Config, dataset: Dataset, load: Load) -> Seen:
    def beside(name: str) -> Path:
        return stored.with_name(stored.name.replace("config.yaml", name))

    if beside(SPLITS).exists():
        return read_splits(beside(SPLITS))
    # Jobs before version 3 noted only a hash of all their data, so it is read and split again.
    then, now, record = read_config(stored), config.data, beside("job.json")
    known = JobRecord.read(record) if record.exists() else TrainRecord.read(beside("train.json"))
    changed = {key for key in then.data | now if then.data.get(key) != now.get(key)}
    if known.data_hash == dataset.fingerprint and changed <= {*_MOVE_NOTHING}:
        return {}
    for place in ({}, {key: now[key] for key in ("path", "root") if key in now}):
        with suppress(BcdlError):
            if (old := load(replace(then, data=then.data | place))).fingerprint == known.data_hash:
                return _splits_of(old)
    require(
        changed & {"_target_", "path"},
        f"The data has changed since {shown(stored.parent)} was made, and that job did not note "
        "which examples it trained on. Put the old data back, or train again on this data.",
    )
    return {}


def _splits_of(dataset: Dataset) -> Seen:
    """Without values that recur in several splits, as they do in a table of few categories."""
    train, val, test = (set(_hashes(each)) for each in (dataset.train, dataset.val, dataset.test))
    alone = (train - val - test, val - train - test, test - train - val)
    return {key: n for n, keys in enumerate(alone) for key in sorted(keys)}


def _strictest(*records: Seen) -> Seen:
    merged: Seen = {}
    for record in records:
        merged |= {key: min(n, merged.get(key, n)) for key, n in record.items()}
    return merged


def _hashes(split: Examples) -> Iterator[int]:
    inputs = split.inputs.cpu().numpy()
    for row in split.rows.tolist():
        yield int.from_bytes(sha256(inputs[row].tobytes()).digest()[:8], signed=True)

"""From arrays to a data set of three splits. Arrays come keyed by the split that holds them."""

import hashlib
from collections.abc import Mapping

import numpy as np
import torch

from bcdl.data.blocks import HoldOut
from bcdl.data.dataset import Dataset
from bcdl.data.examples import Examples
from bcdl.data.groups import check_apart, held_out_groups
from bcdl.data.labels import Targets
from bcdl.errors import BcdlError, require
from bcdl.graph.program import Signature

Arrays = Mapping[str, np.ndarray]
SPLIT_NAMES = {  # what people call the folders and files
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


def divide(
    targets: Targets,
    val_size: float,
    test_size: float = 0,
    *,
    evenly: bool = True,
    groups: Arrays | None = None,
    blocks: HoldOut | None = None,
) -> dict[str, np.ndarray]:
    """The rows of each split. A missing "test" or "val" is held out of the arrays of "train".

    `evenly` holds out the same share of every class, which small data sets need.
    """
    rows = {name: np.arange(len(values)) for name, values in targets.values.items()}
    strata = targets.strata
    if groups:
        check_apart(groups)
    for name, size in (("test", test_size), ("val", val_size)):
        if name in rows:
            continue
        rest = rows["train"]
        try:
            positions = torch.arange(len(rest))
            held = Examples.whole(positions[:, None], positions).hold_out(size)[1].rows.numpy()
            if groups:
                needed = targets.task.has_classes
                held = held_out_groups(groups["train"][rest], strata[rest], len(held), needed)
            elif blocks:
                held = blocks(rest, len(held))
            elif evenly:
                held = _held_out_evenly(strata[rest], len(held))
        except BcdlError as error:
            raise BcdlError(f"data.{name}_size: {error}") from error
        rows["train"], rows[name] = np.delete(rest, held), rest[np.sort(held)]
    return rows


def assemble(
    inputs: Arrays,
    targets: Targets,
    signature: Signature,
    rows: Arrays,
    limit: int | None = None,
    *,
    groups: Arrays | None = None,
    notes: tuple[str, ...] = (),
    standardise: bool | None = None,
) -> Dataset:
    """Inputs are contiguous and are not copied, so they may be mapped from a file."""
    require(
        limit is None or (isinstance(limit, int) and limit > 0),
        f"data.limit={limit} must be a whole number above 0, or null for every example.",
    )
    task, wholes = targets.task, {}
    digest = hashlib.sha256(repr((signature.shape, task.names)).encode())
    if signature.columns or task.kind != "classification":  # stored runs hold the shorter digest
        digest.update(repr((signature.feature_names, task.kind)).encode())
    for name, x in sorted(inputs.items()):
        y = np.ascontiguousarray(targets.values[name], np.int64 if task.has_classes else np.float32)
        labels = torch.from_numpy(y) if y.size else None
        wholes[name] = Examples.whole(torch.from_numpy(x), labels, signature)
        for content in (name.encode(), x.data, y.tobytes()):
            digest.update(content)
        if groups:
            digest.update(np.unique(groups[name], return_inverse=True)[1].astype(np.int64).data)
    train, val, test = (
        _at_most(wholes.get(name, wholes["train"]).subset(torch.from_numpy(rows[name])), limit)
        for name in ("train", "val", "test")
    )
    fingerprint, notes = digest.hexdigest()[:16], (*targets.notes, *notes)
    return Dataset(train, val, test, task, targets.outputs, fingerprint, notes, standardise)


def _held_out_evenly(labels: np.ndarray, count: int) -> np.ndarray:
    shuffled = np.random.RandomState(0).permutation(len(labels))
    grouped = shuffled[np.argsort(labels[shuffled], kind="stable")]
    # Each class spreads its examples evenly over 0..1, and never gives up its last one.
    sizes = np.unique(labels, return_counts=True)[1]
    turn = np.concatenate([np.append((np.arange(n - 1) + 0.5) / n, np.inf) for n in sizes])
    require(
        count <= len(labels) - len(sizes),
        f"Holding out {count} of {len(labels)} examples would leave one of the {len(sizes)} "
        "classes nothing to train on. Add examples, or hold out fewer.",
    )
    return grouped[np.argsort(turn, kind="stable")][:count]


def _at_most(examples: Examples, limit: int | None) -> Examples:
    """A random part, not the first: files are often sorted by class."""
    return examples if limit is None or limit >= len(examples) else examples.hold_out(limit)[1]

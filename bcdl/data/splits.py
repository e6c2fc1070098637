"""From arrays to a data set of three splits. Arrays come keyed by the split that holds them."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from bcdl.data.dataset import Dataset
from bcdl.data.examples import Examples
from bcdl.data.holding_out import HoldOut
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
    targets: Targets, val_size: float, test_size: float = 0, hold_out: HoldOut | None = None
) -> dict[str, np.ndarray]:
    """The rows of each split. A missing "test" or "val" is held out of the arrays of "train": at
    random, unless `hold_out` chooses."""
    rows = {name: np.arange(len(values)) for name, values in targets.values.items()}
    for name, size in (("test", test_size), ("val", val_size)):
        if name in rows:
            continue
        rest = rows["train"]
        try:
            held = Examples.whole(torch.empty(len(rest), 0), None).hold_out(size)[1].rows.numpy()
            held = hold_out(rest, len(held)) if hold_out else held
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
    groups: Arrays | None = None,
    notes: Sequence[str] = (),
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
    notes = (*targets.notes, *notes)
    return Dataset(train, val, test, task, targets.outputs, digest.hexdigest()[:16], notes)


def _at_most(examples: Examples, limit: int | None) -> Examples:
    """A random part, not the first: files are often sorted by class."""
    return examples if limit is None or limit >= len(examples) else examples.hold_out(limit)[1]

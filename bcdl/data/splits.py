"""From arrays to a data set of three splits."""

import hashlib
from collections.abc import Mapping

import numpy as np
import torch

from bcdl.data.dataset import Dataset
from bcdl.data.examples import Examples
from bcdl.errors import BcdlError, require
from bcdl.graph.program import Signature
from bcdl.tasks.task import Task


def assemble(
    inputs: Mapping[str, np.ndarray],
    targets: Mapping[str, np.ndarray],
    signature: Signature,
    task: Task,
    outputs: int,
    *,
    val_size: float,
    test_size: float = 0,
    by_class: bool = False,
    limit: int | None = None,
) -> Dataset:
    """The arrays are keyed by split. A missing "test" or "val" is held out of "train".

    Inputs are contiguous and are not copied, so they may be mapped from a file.
    `by_class` holds out the same share of every class, which small data sets need.
    """
    require(
        limit is None or (isinstance(limit, int) and limit > 0),
        f"data.limit={limit} must be a whole number above 0, or null for every example.",
    )
    splits = {}
    digest = hashlib.sha256(repr((signature.shape, task.names)).encode())
    for name, x in sorted(inputs.items()):
        y = targets[name].astype(np.int64)
        splits[name] = Examples.whole(torch.from_numpy(x), torch.from_numpy(y), signature)
        for content in (name.encode(), x.data, y.data):
            digest.update(content)
    hold_out = _hold_out_by_class if by_class else Examples.hold_out
    for name, size in (("test", test_size), ("val", val_size)):
        if name not in splits:
            try:
                splits["train"], splits[name] = hold_out(splits["train"], size)
            except BcdlError as error:
                raise BcdlError(f"data.{name}_size: {error}") from error
    train, val, test = (_at_most(splits[name], limit) for name in ("train", "val", "test"))
    return Dataset(train, val, test, task, outputs, digest.hexdigest()[:16])


def _hold_out_by_class(examples: Examples, size: float) -> tuple[Examples, Examples]:
    count = len(examples.hold_out(size)[1])
    labels = examples.labels.numpy()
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
    order = torch.from_numpy(grouped[np.argsort(turn, kind="stable")])
    rest, held = order[count:].sort().values, order[:count].sort().values
    return examples.subset(rest), examples.subset(held)


def _at_most(examples: Examples, limit: int | None) -> Examples:
    """A random part, not the first: files are often sorted by class."""
    return examples if limit is None or limit >= len(examples) else examples.hold_out(limit)[1]

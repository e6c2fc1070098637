"""Training examples that stand in where validation data has too few of a class, or of all."""

import numpy as np
import torch
from numpy.typing import NDArray

from bcdl.data.examples import Source

_ENOUGH = 200  # answers of each class, or in all
_MOST = 2000


def witnesses(train: Source, val: Source, by_class: bool, answers: float = 1) -> Source | None:
    """They can show that a file has lost a class, though never that it has kept one. An example
    holds this many `answers`: a language model gives one for each token."""
    classes, held = (_classes(part, by_class) for part in (train, val))
    seen = np.bincount(held, minlength=classes.max() + 1)
    order = np.random.RandomState(0).permutation(len(train))
    order = order[np.argsort(classes[order], kind="stable")]
    grouped = classes[order]
    # How many of its class precede each example, counting those of validation.
    rank = seen[grouped] + np.arange(len(order)) - np.searchsorted(grouped, grouped)
    wanted = min((rank * answers < _ENOUGH).sum(), _MOST)
    chosen = order[np.argsort(rank, kind="stable")][:wanted]
    return train.subset(torch.from_numpy(np.sort(chosen))) if len(chosen) else None


def _classes(examples: Source, by_class: bool) -> NDArray[np.int64]:
    labels = examples.labels if by_class else None
    if labels is None or labels[0].numel() > 1:
        return np.zeros(len(examples), np.int64)
    return labels.flatten().long().clamp(min=0).cpu().numpy()

"""Rows that come in runs, as a recording's do. Held out at random, each would have its likes in
training, and the error would flatter the model."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from bcdl.data.groups import held_out_groups
from bcdl.data.labels import Targets
from bcdl.errors import require

Split = Literal["rows", "blocks"]
HoldOut = Callable[[np.ndarray, int], np.ndarray]  # the positions of about so many of these rows

MOST_COLUMNS = 32  # that are looked at
_LEAST_ROWS = 100  # in fewer, neighbours may be alike by chance
_BLOCKS, _LEAST_RUNS = 50, 5  # a held-out fifth should have a run of each class


def in_blocks(
    x: np.ndarray, targets: Targets, split: Split | None, time: np.ndarray | None = None
) -> HoldOut | None:
    """None if rows may be held out one by one. `time` lists the rows in the order of a clock."""
    order = np.arange(len(x)) if time is None else time
    strata, classes = targets.strata[order], targets.task.has_classes
    starts = np.r_[True, strata[1:] != strata[:-1]]
    if split == "rows" or not (split or _come_in_runs(strata, starts)):
        return None
    runs = np.median(np.unique(strata[starts], return_counts=True)[1])
    recorded = time is not None or _drifts(x.reshape(len(x), -1), strata)
    if runs < _LEAST_RUNS and not (split or recorded):  # merely sorted by the target
        return None
    place = order.argsort()
    if recorded and not classes:  # a block in the middle could be interpolated
        return lambda rows, count: place[rows].argsort()[-count:]
    require(
        runs >= _LEAST_RUNS or split or "test" in targets.values,
        f"The rows are a recording, with only about {runs:.0f} unbroken run(s) of each class. "
        "Neighbouring rows would flatter the test error, and there are too few runs to hold out. "
        f"Record each class {_LEAST_RUNS} times or more, give another recording as the test data, "
        "or name what tells recordings apart in data.group. data.split=blocks holds out stretches "
        "all the same, and data.split=rows is for rows that are independent.",
    )
    # No run is cut, so long as each split can have one.
    first = np.maximum.accumulate(np.where(starts | (runs < 3), np.arange(len(x)), 0))
    blocks, strata = (first * _BLOCKS // len(x))[place], strata[place]
    least = round(len(x) / max(runs, _LEAST_RUNS))
    return lambda rows, count: held_out_groups(
        blocks[rows], strata[rows], max(count, least), classes
    )


def ordered(values: np.ndarray, least_steps: int = 1) -> bool:
    """Whether they rise or fall, but for a few fresh starts."""
    signs = np.sign(np.diff(values))
    steps = np.count_nonzero(signs)
    return bool(steps >= least_steps and abs(signs.sum()) >= 0.8 * steps)


def _come_in_runs(strata: np.ndarray, starts: np.ndarray) -> bool:
    """Whether neighbours differ clearly less often than they would by chance."""
    chance = 1 - np.square(np.bincount(strata) / len(strata)).sum()
    margin = max(0.1, 4 / np.sqrt(len(strata)))
    return len(strata) >= _LEAST_ROWS and bool(starts[1:].mean() < (1 - margin) * chance)


def _drifts(x: np.ndarray, strata: np.ndarray) -> bool:
    """Whether neighbours are much more alike than their targets explain, in an unsorted table."""
    likeness = []
    for column in x.T[:: -(-x.shape[1] // MOST_COLUMNS)]:
        values = column.astype(np.float64)
        if ordered(values):
            return False
        rest = values - (np.bincount(strata, values) / np.bincount(strata).clip(1))[strata]
        if rest.std() > 1e-6 * values.std() > 0:
            likeness.append(rest[1:] @ rest[:-1] / (rest @ rest))
    return bool(likeness and np.mean(likeness) > 0.5)

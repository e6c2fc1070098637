"""Which training examples are held out. One whose likes stay in training flatters the model, so
groups, runs of a recording and copies of a row each stay on one side."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import combinations
from math import prod
from typing import Literal

import numpy as np

from bcdl.data.labels import Targets
from bcdl.data.wording import listed
from bcdl.errors import BcdlError, require

Split = Literal["rows", "blocks"]
HoldOut = Callable[[np.ndarray, int], np.ndarray]  # the positions of about so many of these rows

_MOST_DRAWS = 2000
_WORK = 2_000_000  # groups times draws: among many groups, the first few draws are even enough
_MOST_COLUMNS = 32  # that are looked at
_LEAST_ROWS = 100  # in fewer, neighbours may be alike by chance
_BLOCKS, LEAST_RUNS = 50, 5  # a held-out fifth should have a run of each class


def by_groups(targets: Targets, groups: Mapping[str, np.ndarray]) -> HoldOut:
    """Whole groups, such as patients or speakers. Without any, single examples."""
    if not groups:
        return partial(_evenly, targets.strata)
    for one, other in combinations(groups, 2):
        shared = np.intersect1d(groups[one], groups[other])
        require(
            not shared.size,
            f"The {one} and {other} data share these groups of data.group: {listed(shared)}. "
            f"Move each to one side, or give all the data as one, and bcdl will split it by group.",
        )
    return partial(_whole_groups, groups["train"], targets.strata, targets.task.has_classes)


def by_likeness(
    x: np.ndarray, targets: Targets, split: Split | None, time: np.ndarray | None = None
) -> HoldOut:
    """For rows `x` that have no groups. `time` lists them in the order of a clock."""
    if split == "rows" or {"val", "test"} <= targets.values.keys():
        return by_groups(targets, {})
    x = x.reshape(len(x), -1)
    columns = x.T[:: -(-x.shape[1] // _MOST_COLUMNS)]
    blocks = _in_blocks(columns, targets, bool(split), time)
    return blocks or by_groups(targets, _copies(x, columns))


def ordered(values: np.ndarray, least_steps: int = 1) -> bool:
    """Whether they rise or fall, but for a few fresh starts."""
    signs = np.sign(np.diff(values))
    steps = np.count_nonzero(signs)
    return bool(steps >= least_steps and abs(signs.sum()) >= 0.8 * steps)


def _evenly(strata: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """The same share of every class, which small data sets need."""
    labels = strata[rows]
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


def _whole_groups(
    groups: np.ndarray, strata: np.ndarray, keep: bool, rows: np.ndarray, count: int
) -> np.ndarray:
    """Of many seeded draws of groups, the one nearest to the same share of every class.

    With `keep`, no class leaves training altogether.
    """
    groups, classes = (np.unique(each[rows], return_inverse=True)[1] for each in (groups, strata))
    sizes, totals = np.bincount(groups), np.bincount(classes)
    pairs, counts = np.unique(groups * len(totals) + classes, return_counts=True)
    group_of, class_of = np.divmod(pairs, len(totals))
    random, share = np.random.RandomState(0), count / len(groups)
    best, least = None, np.inf
    for _ in range(np.clip(_WORK // len(pairs), 1, _MOST_DRAWS)):
        order = random.permutation(len(sizes))
        last = np.full(len(totals), 0 if keep else len(sizes) - 1)
        np.maximum.at(last, class_of, order.argsort()[group_of])
        order = np.delete(order, last)  # the last group to hold each class stays
        if not order.size:
            continue
        chosen = np.zeros(len(sizes), bool)
        chosen[order[: np.abs(sizes[order].cumsum() - count).argmin() + 1]] = True
        shares = np.bincount(class_of, counts * chosen[group_of]) / totals
        cost = np.square(shares / share - 1).sum() + (shares == 0).sum()
        if cost < least:
            best, least = chosen, cost
    if best is None:
        raise BcdlError(
            f"None of the {len(sizes)} groups that are left can be held out, as training needs "
            "examples of every class. Add groups, or name smaller ones in data.group. Without "
            "that key, data.split=rows holds out single rows."
        )
    return np.flatnonzero(best[groups])


def _copies(x: np.ndarray, columns: np.ndarray) -> dict[str, np.ndarray]:
    """Groups of identical rows. Rows that few values make up are alike by nature, and so is a very
    common one: new data will hold them too."""
    hashes = np.fromiter((hash(row.tobytes()) for row in x), np.int64)
    different = 1 + int(np.count_nonzero(np.diff(np.sort(hashes))))
    if different == len(x) or prod(len(np.unique(each)) for each in columns) < 100 * different:
        return {}
    _, first, group, sizes = np.unique(
        hashes, return_index=True, return_inverse=True, return_counts=True
    )
    copied = sizes[group] <= max(10, len(x) / 100)
    return {"train": np.where(copied, first[group], np.arange(len(x)))}


def _in_blocks(
    columns: np.ndarray, targets: Targets, asked: bool, time: np.ndarray | None
) -> HoldOut | None:
    """None if the rows do not come in runs."""
    order = np.arange(columns.shape[1]) if time is None else time
    strata, classes = targets.strata[order], targets.task.has_classes
    starts = np.r_[True, strata[1:] != strata[:-1]]
    if not (asked or _come_in_runs(strata, starts)):
        return None
    runs = np.median(np.unique(strata[starts], return_counts=True)[1])
    recorded = time is not None or _drifts(columns, strata)
    if runs < LEAST_RUNS and not (asked or recorded):  # merely sorted by the target
        return None
    place = order.argsort()
    if recorded and not classes:  # a block in the middle could be interpolated
        return lambda rows, count: place[rows].argsort()[-count:]
    require(
        runs >= LEAST_RUNS or asked or "test" in targets.values,
        f"The rows are a recording, with only about {runs:.0f} unbroken run(s) of each class. "
        "Neighbouring rows would flatter the test error, and there are too few runs to hold out. "
        f"Record each class {LEAST_RUNS} times or more, give another recording as the test data, "
        "or name what tells recordings apart in data.group. data.split=blocks holds out stretches "
        "all the same, and data.split=rows is for rows that are independent.",
    )
    # No run is cut, so long as each split can have one.
    first = np.maximum.accumulate(np.where(starts | (runs < 3), np.arange(len(order)), 0))
    blocks, strata = (first * _BLOCKS // len(order))[place], strata[place]
    least = round(len(order) / max(runs, LEAST_RUNS))
    return lambda rows, count: _whole_groups(blocks, strata, classes, rows, max(count, least))


def _come_in_runs(strata: np.ndarray, starts: np.ndarray) -> bool:
    """Whether neighbours differ clearly less often than they would by chance."""
    chance = 1 - np.square(np.bincount(strata) / len(strata)).sum()
    margin = max(0.1, 4 / np.sqrt(len(strata)))
    return len(strata) >= _LEAST_ROWS and bool(starts[1:].mean() < (1 - margin) * chance)


def _drifts(columns: np.ndarray, strata: np.ndarray) -> bool:
    """Whether neighbours are much more alike than their targets explain, in an unsorted table."""
    likeness = []
    for column in columns:
        values = column.astype(np.float64)
        if ordered(values):
            return False
        rest = values - (np.bincount(strata, values) / np.bincount(strata).clip(1))[strata]
        if rest.std() > 1e-6 * values.std() > 0:
            likeness.append(rest[1:] @ rest[:-1] / (rest @ rest))
    return bool(likeness and np.mean(likeness) > 0.5)

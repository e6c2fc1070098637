"""Keeping each group, such as a patient or a speaker, inside one split."""

import re
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np

from bcdl.data.wording import listed
from bcdl.errors import BcdlError, require

_MOST_DRAWS = 2000
_WORK = 2_000_000  # groups times draws: among many groups, the first few draws are even enough


def groups_in_names(pattern: str, files: Sequence[Path]) -> np.ndarray:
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


def check_apart(groups: Mapping[str, np.ndarray]) -> None:
    for one, other in combinations(groups, 2):
        shared = np.intersect1d(groups[one], groups[other])
        require(
            not shared.size,
            f"The {one} and {other} data share these groups of data.group: {listed(shared)}. "
            f"Move each to one side, or give all the data as one, and bcdl will split it by group.",
        )


def held_out_groups(groups: np.ndarray, classes: np.ndarray, count: int, keep: bool) -> np.ndarray:
    """The positions of about `count` examples that make up whole groups.

    Of many seeded draws, it takes the one that comes nearest to the same share of every class.
    With `keep`, no class leaves training altogether.
    """
    groups, classes = (np.unique(values, return_inverse=True)[1] for values in (groups, classes))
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

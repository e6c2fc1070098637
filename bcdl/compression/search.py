"""The one search, for the boldest setting that stays within what is allowed."""

from collections.abc import Callable, Sequence
from math import inf
from typing import TypeVar

import numpy as np

from bcdl.progress import progress

_MOST_LEAP = 16  # the factor between one setting that is tried and the next

T = TypeVar("T")


def search(
    settings: Sequence[float],
    make: Callable[[float], T],
    used: Callable[[T], float],
    *,
    start: float | None = None,
    near: float = 1,
    tries: float = inf,
) -> tuple[float, T]:
    """Of `settings` that go from safe to bold, the last whose result has `used` at most 1, with
    that result. If none has, it is the first.

    It bisects. Where each try is dear, give a `start`: the settings must then rise, and it leaps
    as if the share that is used were in proportion to them. Once one has passed, it stops after
    so many `tries`, or at a share of `near`.
    """
    safe, bold, best = 0, len(settings), None
    guess = None if start is None else int(np.searchsorted(settings, start))
    expected = (bold - 1).bit_length() if start is None else None  # a leap may land at once
    with progress(None, "Searching", expected, "try") as bar:
        while bold - safe > 1:
            at = (safe + bold) // 2
            if guess is not None and (safe < guess < bold or not safe or bold == len(settings)):
                at = min(max(guess, safe + 1), bold - 1)
            found = make(settings[at])
            share, tries = used(found), tries - 1
            safe, bold, best = (at, bold, found) if share <= 1 else (safe, at, best)
            bar.update()
            if safe and (tries <= 0 or near < share <= 1):
                break
            leap = min(max((1 + near) / 2 / max(share, 1e-9), 1 / _MOST_LEAP), _MOST_LEAP)
            leaps = start is not None and tries > 0
            guess = int(np.searchsorted(settings, settings[at] * leap)) if leaps else None
    return settings[safe], make(settings[0]) if best is None else best

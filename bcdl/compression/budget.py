"""Steering fine-tuning to a size."""

from dataclasses import replace
from math import exp, log

import numpy as np

from bcdl.compression.plain import last_passing
from bcdl.compression.quantize import rounded
from bcdl.compression.subject import Subject

ROUNDS = 32  # a budget needs this many corrections of the price, however short the run
_ARRIVAL = 0.6  # the share of the run in which the size glides down to the budget
_HEADROOM = 0.04  # a size falls by about this share as the rate does, and weights never come back
_PROPORTIONAL_GAIN = 3  # a size answers a price slowly, so its trend counts for more than its level
_LARGEST_CORRECTION = 0.5  # of the price's log, in one round
_MOST_CUTS = 1 << 16  # that trimming tries


def coded_size(subject: Subject, limit: int) -> int:
    return len(rounded(subject, limit=limit).encode().content)


def correction(sizes: list[int], max_bytes: int, rounds: int) -> float:
    """The factor on the price that keeps the size on its way to the budget: a proportional and
    integral controller on the log of the size."""

    def excess(number: int) -> float:
        ahead = max(0, 1 - number / (_ARRIVAL * rounds)) ** 2
        glide = ahead * max(0, log(sizes[0] / max_bytes)) + _HEADROOM * (1 - (number / rounds) ** 4)
        return log(sizes[number] / max_bytes) - glide

    now, before = excess(len(sizes) - 1), excess(max(0, len(sizes) - 2))
    change = min(1, ROUNDS / rounds) * now + _PROPORTIONAL_GAIN * (now - before)
    return exp(min(max(change, -_LARGEST_CORRECTION), _LARGEST_CORRECTION))


def trimmed(subject: Subject, max_bytes: int, limit: int) -> Subject:
    """Zeroes as few of the smallest weights as bring the file within the budget, or else as many
    as leave a working net."""

    def without(cut: float) -> Subject:
        weights = subject.weights.items()
        return subject.with_weights(
            {key: replace(w, values=w.values * (np.abs(w.values) >= cut)) for key, w in weights}
        )

    if coded_size(subject, limit) <= max_bytes:
        return subject
    sizes = np.concatenate([np.abs(w.values).ravel() for w in subject.weights.values()])
    nonzero = sizes[sizes >= 0.5]
    cuts = [0.0, *np.unique(nonzero[:: len(nonzero) // _MOST_CUTS + 1]).tolist()]
    deepest = last_passing(cuts, lambda cut: not rounded(without(cut), limit=limit).is_constant)
    cuts = [cut for cut in reversed(cuts) if cut <= deepest]
    return without(last_passing(cuts, lambda cut: coded_size(without(cut), limit) <= max_bytes))

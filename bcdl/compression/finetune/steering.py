"""Steering fine-tuning to its limits."""

from dataclasses import replace
from math import exp, log

import numpy as np

from bcdl.compression.limits import Limits
from bcdl.compression.network.base import Network
from bcdl.compression.quantize.nearest import rounded
from bcdl.compression.search import search

ROUNDS = 32  # a budget needs this many corrections of the price, however short the run
_ARRIVAL = 0.6  # the share of the run in which the size glides down to the budget
_RAM_ARRIVAL = 0.4
_HEADROOM = 0.06  # a size falls by about this share as the rate does, and weights never come back
_PROPORTIONAL_GAIN = 3  # a size answers a price slowly, so its trend counts for more than its level
_LARGEST_CORRECTION = 0.5  # of the price's log, in one round
_MOST_CUTS = 1 << 16  # that trimming tries


def ram_allowed(first: int, max_ram: int, progress: float) -> float:
    """Channels go early and a few at a time, so that the others can take over their work."""
    return max_ram + max(0, first - max_ram) * max(0, 1 - progress / _RAM_ARRIVAL) ** 2


def correction(sizes: list[float], most: int, rounds: int) -> float:
    """The factor on the price that keeps the size on its way to the budget: a proportional and
    integral controller on the log of the size."""

    def excess(number: int) -> float:
        ahead = max(0, 1 - number / (_ARRIVAL * rounds)) ** 2
        glide = ahead * max(0, log(sizes[0] / most)) + _HEADROOM * (1 - (number / rounds) ** 4)
        return log(sizes[number] / most) - glide

    now, before = excess(len(sizes) - 1), excess(max(0, len(sizes) - 2))
    change = min(1, ROUNDS / rounds) * now + _PROPORTIONAL_GAIN * (now - before)
    return exp(min(max(change, -_LARGEST_CORRECTION), _LARGEST_CORRECTION))


def trimmed(network: Network, limits: Limits, limit: int) -> Network:
    """Zeroes as few of the smallest weights as bring the file within the limits, or else as many
    as leave a working net."""

    def without(cut: float) -> Network:
        weights = network.weights.items()
        return network.with_weights(
            {key: replace(w, values=w.values * (np.abs(w.values) >= cut)) for key, w in weights}
        )

    if limits.load(rounded(network, limit=limit)) <= 1:
        return network
    sizes = np.concatenate([np.abs(w.values).ravel() for w in network.weights.values()])
    nonzero = sizes[sizes >= 0.5]
    cuts = [0.0, *np.unique(nonzero[:: len(nonzero) // _MOST_CUTS + 1]).tolist()]
    deepest, _ = search(cuts, without, lambda x: 2 * rounded(x, limit=limit).is_constant)
    cuts = [cut for cut in reversed(cuts) if cut <= deepest]
    return search(cuts, without, lambda x: limits.load(rounded(x, limit=limit)))[1]

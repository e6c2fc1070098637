"""Steering fine-tuning to a size."""

from dataclasses import replace
from math import exp, log

import numpy as np

from bcdl.codec.file import encode
from bcdl.compression.plain import last_passing
from bcdl.compression.quantize import rounded
from bcdl.graph.program import Program
from bcdl.graph.shrink import is_constant

_ARRIVAL = 0.6  # the share of the run in which the size glides down to the budget
_HEADROOM = 0.04  # a size falls by about this share as the rate does, and weights never come back


def coded_size(program: Program, limit: int) -> int:
    return len(encode(rounded(program, limit=limit)).content)


def correction(sizes: list[int], max_bytes: int, rounds: int) -> float:
    """The factor on the price that keeps the size on its way to the budget: a proportional and
    integral controller on the log of the size."""

    def excess(number: int) -> float:
        ahead = max(0, 1 - number / (_ARRIVAL * rounds)) ** 2
        glide = ahead * max(0, log(sizes[0] / max_bytes)) + _HEADROOM * (1 - (number / rounds) ** 4)
        return log(sizes[number] / max_bytes) - glide

    now, before = excess(len(sizes) - 1), excess(max(0, len(sizes) - 2))
    return exp(min(max(min(1, 32 / rounds) * now + 3 * (now - before), -0.5), 0.5))


def trimmed(program: Program, max_bytes: int, limit: int) -> Program:
    """Zeroes as few of the smallest weights as bring the file within the budget, or else as many
    as leave a working net."""

    def without(cut: float) -> Program:
        weights = {index: layer.weights for index, layer in program.layers.items()}
        return program.with_weights(
            {i: replace(w, values=w.values * (np.abs(w.values) >= cut)) for i, w in weights.items()}
        )

    if coded_size(program, limit) <= max_bytes:
        return program
    sizes = np.concatenate([np.abs(op.weights.values).ravel() for op in program.layers.values()])
    cuts = [0.0, *np.unique(sizes[sizes >= 0.5]).tolist()]
    deepest = last_passing(cuts, lambda cut: not is_constant(rounded(without(cut), limit=limit)))
    cuts = [cut for cut in reversed(cuts) if cut <= deepest]
    return without(last_passing(cuts, lambda cut: coded_size(without(cut), limit) <= max_bytes))

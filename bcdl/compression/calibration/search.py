"""Meets a budget in as few passes as possible."""

from collections.abc import Callable, Mapping
from math import inf
from typing import TypeVar

from bcdl.compression.calibration.forecast import Steering
from bcdl.compression.subject import Key, Subject
from bcdl.graph.weights import Array

_MOST_PASSES = 12
_NARROW = 1.05  # a file within this factor of its budget is not the smallest that there is
_MOST_LEAP = 16.0  # the factor between one divergence that is tried and the next

S = TypeVar("S", bound=Subject)


def fill(
    steered: Callable[[Steering], S],
    forecast: Mapping[Key, Array],
    max_bytes: int,
    overhead: int,
    slack: float,
) -> S:
    """The first file that fits with at most the share `slack` to spare, which grows with each
    pass. Every pass starts from what the last one found of the layers and of the real coder."""
    aim = (1 - slack / 2) * max_bytes
    budget, sizes, best = aim - overhead, [], None
    for number in range(1, _MOST_PASSES + 1):
        steering = Steering(forecast, budget)
        found = steered(steering)
        size = len(found.encode().content)
        rank = (size > max_bytes, abs(size - max_bytes))
        if best is None or rank < best[0]:
            best = rank, found
        if best[0] <= (False, number * slack * max_bytes):
            break
        if size in sizes:
            if not max_bytes < size <= _NARROW * max_bytes:
                break
            aim -= size - aim  # it keeps missing by a few bytes
        sizes.append(size)
        forecast, budget = steering.learnt, steering.spent + aim - size
    assert best
    return best[1]


def coarsest(
    rounded: Callable[[float], S],
    loss: Callable[[S], float],
    allowed: float,
    start: float,
    passes: int,
    near: float,
) -> S:
    """Searches the divergences that `rounded` takes, as if the loss were in proportion to them,
    and by bisection where it is not. Once one has passed, it stops after `passes`, or when no
    more than the share 1 - `near` is left to gain."""
    tried, passed, failed, best = start, 0.0, inf, None
    for number in range(1, _MOST_PASSES + 1):
        found = rounded(tried)
        lost = loss(found)
        if best is None or lost <= max(allowed, best[0]):
            best = lost, found
        passed, failed = (tried, failed) if lost <= allowed else (passed, tried)
        nearly = 0 < near * allowed <= lost <= allowed or passed > near * failed
        if passed and (nearly or number >= passes):
            break
        leap = (1 + near) / 2 * allowed / lost if lost > 0 else _MOST_LEAP
        tried *= min(max(leap, 1 / _MOST_LEAP), _MOST_LEAP)
        if passed and failed < inf and not passed < tried < failed:
            tried = (passed * failed) ** 0.5
    assert best
    return best[1]

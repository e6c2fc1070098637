"""Where each buffer of a C export lies in its scratch memory, and what is left to work in."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

_ALIGNMENT = 4


@dataclass(eq=False)
class Buffer:
    """`size` cells: an array of the caller's if it has a `name`, or else part of the scratch."""

    size: int
    kind: np.dtype[Any]
    name: str | None = None
    value: int = 0  # the program's, where it holds one that layers make

    @property
    def nbytes(self) -> int:
        return self.size * self.kind.itemsize

    @property
    def limits(self) -> tuple[int, int]:
        return int(np.iinfo(self.kind).min), int(np.iinfo(self.kind).max)


class Span(NamedTuple):
    start: int
    size: int


class Memory(NamedTuple):
    """All in bytes."""

    size: int
    offsets: dict[Buffer, int]
    free: list[Span]  # the largest, during each step
    crowded: list[Buffer]  # those that are alive when it is fullest


Uses = Sequence[Sequence[Buffer]]  # for each step, those that it reads or writes
Heirs = dict[Buffer, Buffer]  # one that is written over another, and so has its place
Lives = dict[Buffer, range]  # the steps during which each is needed


def pack(uses: Uses) -> dict[Buffer, int]:
    """Gives each buffer, largest first, the lowest free offset."""
    lives, offsets = _lives(uses, {}), dict[Buffer, int]()
    for buffer in sorted(lives, key=lambda buffer: -buffer.nbytes):
        gaps = _gaps(offsets, lives, lives[buffer], sys.maxsize)
        offsets[buffer] = next(gap.start for gap in gaps if gap.size >= buffer.nbytes)
    return offsets


def needs(uses: Uses, work: Sequence[int], heirs: Heirs) -> list[int]:
    """The bytes in use during each step."""
    totals = np.array(work)
    for buffer, life in _lives(uses, heirs).items():
        totals[life.start : life.stop] += _aligned(buffer.nbytes)
    return totals.tolist()


def arrange(uses: Uses, work: Sequence[int], heirs: Heirs) -> Memory:
    """As `pack`, but tighter, and so that each step has its `work` of free bytes in one piece."""
    lives, totals = _lives(uses, heirs), needs(uses, work, heirs)
    size = max(totals)
    alive = [buffer for buffer, life in lives.items() if totals.index(size) in life]
    alive += [heir for heir, buffer in heirs.items() if buffer in alive]
    # Largest first suits branches. In a chain it is best to take turns at the two ends.
    largest_first = sorted(lives, key=lambda buffer: -buffer.nbytes)
    while True:
        for order in (list(lives), largest_first):
            if found := _within(size, order, lives, work):
                offsets = found[0] | {heir: found[0][buffer] for heir, buffer in heirs.items()}
                return Memory(size, offsets, found[1], alive)
        size += _aligned(size // 32 + 1)


def _within(
    size: int, order: list[Buffer], lives: Lives, work: Sequence[int]
) -> tuple[dict[Buffer, int], list[Span]] | None:
    offsets: dict[Buffer, int] = {}
    for buffer in order:
        needed = _aligned(buffer.nbytes)
        fitting = [gap for gap in _gaps(offsets, lives, lives[buffer], size) if gap.size >= needed]
        if not fitting:
            return None
        lowest, highest = fitting[0].start, sum(fitting[-1]) - needed
        offsets[buffer] = lowest if lowest <= size - needed - highest else highest
    gaps = (_gaps(offsets, lives, range(now, now + 1), size) for now in range(len(work)))
    free = [max(each, key=lambda gap: gap.size) for each in gaps]
    fits = all(gap.size >= needed for gap, needed in zip(free, work, strict=True))
    return (offsets, free) if fits else None


def _lives(uses: Uses, heirs: Heirs) -> Lives:
    lives: Lives = {}
    for now, buffers in enumerate(uses):
        for buffer in map(heirs.get, buffers, buffers):
            if not buffer.name:
                lives[buffer] = range(lives[buffer].start if buffer in lives else now, now + 1)
    return lives


def _gaps(offsets: dict[Buffer, int], lives: Lives, life: range, size: int) -> list[Span]:
    """What is free of `size` bytes during these steps."""
    alive = [b for b in offsets if lives[b].start < life.stop and life.start < lives[b].stop]
    found, start = [], 0
    for buffer in sorted(alive, key=offsets.__getitem__):
        found.append(Span(start, offsets[buffer] - start))
        start = max(start, offsets[buffer] + _aligned(buffer.nbytes))
    return [*found, Span(start, size - start)]


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT

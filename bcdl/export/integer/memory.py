"""Where each buffer lies in the scratch memory, and how much is left for each step to work in."""

from collections.abc import Sequence
from typing import NamedTuple

from bcdl.export.integer.cells import Buffer
from bcdl.export.integer.steps import Step

_ALIGNMENT = 4


class Span(NamedTuple):
    start: int
    size: int


class Memory(NamedTuple):
    """All in bytes."""

    size: int
    offsets: dict[Buffer, int]
    free: list[Span]  # the largest, during each step
    crowded: list[Buffer]  # those that are alive when it is fullest


def arrange(steps: Sequence[Step]) -> Memory:
    lives: dict[Buffer, range] = {}
    for now, step in enumerate(steps):
        for buffer in (*step.sources, step.target):
            if not buffer.name:
                lives[buffer] = range(lives[buffer].start if buffer in lives else now, now + 1)
    # Largest first suits branches. In a chain it is best to take turns at the two ends.
    largest_first = sorted(lives, key=lambda buffer: -buffer.nbytes)
    alive = [[b for b, life in lives.items() if now in life] for now in range(len(steps))]
    needs = [
        step.work + sum(_aligned(buffer.nbytes) for buffer in buffers)
        for step, buffers in zip(steps, alive, strict=True)
    ]
    size = max(needs)
    while True:
        for order in (list(lives), largest_first):
            if found := _within(size, order, lives, steps):
                return Memory(size, *found, alive[needs.index(max(needs))])
        size += _aligned(size // 32 + 1)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _within(
    size: int, order: list[Buffer], lives: dict[Buffer, range], steps: Sequence[Step]
) -> tuple[dict[Buffer, int], list[Span]] | None:
    offsets: dict[Buffer, int] = {}

    def gaps(life: range) -> list[Span]:
        alive = [b for b in offsets if lives[b].start < life.stop and life.start < lives[b].stop]
        found, start = [], 0
        for buffer in sorted(alive, key=offsets.__getitem__):
            found.append(Span(start, offsets[buffer] - start))
            start = max(start, offsets[buffer] + _aligned(buffer.nbytes))
        return [*found, Span(start, size - start)]

    for buffer in order:
        needed = _aligned(buffer.nbytes)
        fitting = [gap for gap in gaps(lives[buffer]) if gap.size >= needed]
        if not fitting:
            return None
        lowest, highest = fitting[0].start, sum(fitting[-1]) - needed
        offsets[buffer] = lowest if lowest <= size - needed - highest else highest
    free = [max(gaps(range(now, now + 1)), key=lambda gap: gap.size) for now in range(len(steps))]
    fits = all(gap.size >= step.work for gap, step in zip(free, steps, strict=True))
    return (offsets, free) if fits else None

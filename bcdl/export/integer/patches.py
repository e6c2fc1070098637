"""Running the first layers patch by patch, so that the maps between them are never whole.

A patch is a band of rows, or a stretch of a signal. The lines that the next patch reads again are
kept for it, so nothing is computed twice, and the bits stay the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from bcdl.export.integer.cells import WORD, Grid
from bcdl.export.integer.layer import Layer
from bcdl.export.integer.loops import is_ragged
from bcdl.export.integer.steps import Step
from bcdl.export.memory import Buffer
from bcdl.graph.weights import Array


@dataclass(frozen=True, eq=False)
class Move(Step):
    """Copies the cells of `grid`, a run for each channel, to runs that lie `pitch` apart."""

    grid: Grid
    pitch: int

    @property
    def starts(self) -> tuple[int, ...]:
        return (self.grid.start,)

    def places(self, count: int) -> Array:
        return Grid(self.at, self.grid.shape, (self.pitch, 1)).places.ravel()

    def apply(self, x: Array) -> Array:
        return x[:, self.grid.places]


def chains(steps: Sequence[Step]) -> list[int]:
    """How many of the first steps can run so: layers, of whose maps only the last is read later."""
    layers: list[Layer] = []
    made: dict[Buffer, Layer] = {}
    for step in takewhile(lambda step: _reads_maps(step, made), steps[_first(steps) :]):
        assert isinstance(step, Layer)
        layers.append(made.setdefault(step.target, step))
    found = []
    for count in range(2, len(layers) + 1):
        end, inner = _first(steps) + count, {layer.target for layer in layers[: count - 1]}
        if not any(inner & {*step.sources} for step in steps[end:]):
            found.append(end)
    return found


def patched(steps: Sequence[Step], end: int, count: int) -> list[Step] | None:
    """With the layers before `end` in `count` patches. None if they cannot be cut so."""
    layers = [step for step in steps[_first(steps) : end] if isinstance(step, Layer)]
    axis = int(all(layer.grid.shape[1] == layer.shape[1] == 1 for layer in layers))
    if (length := layers[-1].shape[1 + axis]) < count:
        return None
    # Rounded down, so that the first patch, which has nothing kept for it, is no longer.
    bands = [range(n * length // count, (n + 1) * length // count) for n in range(count)]
    made = dict.fromkeys(layers, 0)
    patches = [_Patch(layers, axis, band, made) for band in bands]
    if not all(patch.is_sound for patch in patches):
        return None
    # With room for as many lines in each patch, they share their loops.
    room = {x: max(len(patch.held[x]) for patch in patches) for x in layers[:-1]}
    cut, kept = list(steps[: _first(steps)]), dict[Layer, Buffer]()
    for patch, following in zip(patches, [*patches[1:], None], strict=True):
        cut += patch.steps(room, kept, following)
    return [*cut, *steps[end:]]


class _Patch:
    """`held` has the lines of each layer's map that it needs, and `new` those that it makes."""

    def __init__(self, layers: list[Layer], axis: int, band: range, made: dict[Layer, int]) -> None:
        self.layers, self.axis, self.is_sound = layers, axis, True
        self.makers = {layer.target: layer for layer in layers[:-1]}
        self.held, self.new = {layers[-1]: band}, dict[Layer, range]()
        for layer in reversed(layers):
            # Early layers run ahead, so in the last patches they may have nothing left to make.
            wanted = self.held.get(layer, range(made[layer], 0))
            held = self.held[layer] = range(wanted.start, max(wanted.stop, made[layer]))
            new = self.new[layer] = range(max(held.start, made[layer]), held.stop)
            made[layer] = held.stop
            if not new:
                continue
            self.is_sound &= bool(self._reads(layer)[0])
            for source, read in zip(layer.sources, (self._reads(layer)[0], new), strict=False):
                if maker := self.makers.get(source):
                    other = self.held.get(maker, read)
                    self.held[maker] = range(
                        min(read.start, other.start), max(read.stop, other.stop)
                    )

    def _reads(self, layer: Layer) -> tuple[range, tuple[int, int]]:
        """The lines of its input, and the padding around them."""
        axis, conv, pool, new = self.axis, layer.conv, layer.pool, self.new[layer]
        first, last = (line * pool.stride[axis] for line in (new.start, new.stop - 1))
        start = first * conv.stride[axis] - conv.padding[axis][0]
        stop = start + (last - first + pool.kernel[axis] - 1) * conv.stride[axis] + conv.span[axis]
        lines = range(max(start, 0), min(stop, layer.grid.shape[1 + axis]))
        return lines, (lines.start - start, stop - lines.stop)

    def _line(self, layer: Layer) -> int:
        return 1 if self.axis else layer.shape[2]

    def steps(
        self, room: dict[Layer, int], kept: dict[Layer, Buffer], following: "_Patch | None"
    ) -> list[Step]:
        """It takes what was `kept` for it, and leaves there what the `following` one needs."""
        steps: list[Step] = []
        buffers: dict[Layer, Buffer] = {}
        for layer in self.layers:
            channels, line, held = layer.shape[0], self._line(layer), self.held[layer]
            if layer not in room:
                at = layer.at + held.start * line
                steps.append(self._cut(layer, buffers, layer.target, at, layer.plane_pitch))
                continue
            pitch, at = room[layer] * line, (self.new[layer].start - held.start) * line
            y = buffers[layer] = replace(layer.target, size=channels * pitch)
            if at:
                steps.append(Move((kept[layer],), y, 0, Grid(0, (channels, at), (at, 1)), pitch))
            if self.new[layer]:
                steps.append(self._cut(layer, buffers, y, at, pitch))
            if following and (shared := (held.stop - following.held[layer].start) * line) > 0:
                kept[layer] = replace(y, size=channels * shared)
                grid = Grid(len(held) * line - shared, (channels, shared), (pitch, 1))
                steps.append(Move((y,), kept[layer], 0, grid, shared))
        return steps

    def _cut(
        self, layer: Layer, buffers: dict[Layer, Buffer], y: Buffer, at: int, pitch: int
    ) -> Layer:
        (lines, margins), axis, sources = self._reads(layer), self.axis, list(layer.sources)
        (start, shape, pitches), addend = layer.grid, layer.addend
        if maker := self.makers.get(sources[0]):
            sources[0] = buffers[maker]
            start, channel = (n * sources[0].size // maker.target.size for n in (start, pitches[0]))
            start, pitches = (
                start - self.held[maker].start * self._line(maker),
                (channel, *pitches[1:]),
            )
        if addend:
            first = self.new[layer].start
            if maker := self.makers.get(sources[1]):
                sources[1], first = buffers[maker], first - self.held[maker].start
            addend = addend._replace(
                start=first * self._line(layer), pitch=sources[1].size // layer.shape[0]
            )
        shape = (*shape[: 1 + axis], len(lines), *shape[2 + axis :])
        padding = (layer.conv.padding[0], margins) if axis else (margins, layer.conv.padding[1])
        return replace(
            layer,
            sources=tuple(sources),
            target=y,
            at=at,
            pitch=pitch,
            grid=Grid(start + lines.start * pitches[1 + axis], shape, pitches),
            conv=replace(layer.conv, padding=padding),
            addend=addend,
        )


def _first(steps: Sequence[Step]) -> int:
    """A front end for sound comes before any layer."""
    return next(index for index, step in enumerate(steps) if isinstance(step, Layer))


def _reads_maps(step: Step, made: dict[Buffer, Layer]) -> bool:
    """Whether it is a layer that reads the earlier ones' maps line for line, and makes its own."""
    if not isinstance(step, Layer) or is_ragged(step) or step.target.kind == WORD:
        return False
    if np.prod(step.shape) != step.target.size:
        return False
    if step.addend and (maker := made.get(step.sources[1])) and maker.shape != step.shape:
        return False
    if not (maker := made.get(step.sources[0])):
        return True
    whole = np.arange(maker.target.size).reshape(maker.shape)
    if step.grid.shape[1:] != maker.shape[1:] or step.grid.start % whole[0].size:
        return False
    places = step.grid.places
    return bool((places % whole[0].size == whole[0]).all() and np.ptp(places[0]) < whole[0].size)

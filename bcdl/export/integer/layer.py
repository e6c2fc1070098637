"""The step that does nearly everything: a sparse convolution, a max pool, a rescale and a clamp.

A dense layer is one on a map of 1 x 1. Averages, scales and copies are ones with simple weights.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf, prod
from typing import NamedTuple

import numpy as np

from bcdl.export.integer.cells import NOWHERE, Grid, View
from bcdl.export.integer.fixed import LIMIT, Rescale
from bcdl.export.integer.steps import Step
from bcdl.export.memory import Buffer
from bcdl.graph import ops
from bcdl.graph.ops import Pair, Shape
from bcdl.graph.weights import Array, Weights

NO_POOL = ops.Pool("max", (1, 1), (1, 1))
_FEWEST_SUMS = 32  # in a tile; with fewer, decoding a weight takes longer than using it
OUTPUT_TOP = 1 << 20  # the largest that an output could be, in its own units


class Addend(NamedTuple):
    """A layer's second source, whose cells it adds times `gain` before its last shift."""

    gain: int
    start: int
    pitch: int  # from one channel to the next


@dataclass(frozen=True, eq=False)
class Layer(Step):
    """`conv` has whole weights, and reads `cell * spacing - zero` on `grid`."""

    grid: Grid
    spacing: int
    zero: int
    conv: ops.Conv
    pool: ops.Pool
    rescale: Rescale
    low: int
    high: int
    addend: Addend | None = None
    pitch: int = 0  # of the target's channels, if it makes only a patch of each
    least_sums: int = field(default=_FEWEST_SUMS, kw_only=True)

    @property
    def starts(self) -> tuple[int, ...]:
        return (self.grid.start, self.addend.start) if self.addend else (self.grid.start,)

    @property
    def overwrites(self) -> tuple[Buffer, ...]:
        return () if self.pitch else tuple(x for x in self.sources[1:] if x != self.sources[0])

    @property
    def plane_pitch(self) -> int:
        return self.pitch or prod(self.shape[1:])

    def places(self, count: int) -> Array:
        return self._planes(self.at, self.plane_pitch).ravel()

    def _planes(self, start: int, pitch: int) -> Array:
        return Grid(start, self.shape, (pitch, self.shape[2], 1)).places

    @property
    def coded(self) -> Array:
        """The weights that the stream holds, a row for each output channel."""
        return self.conv.weights.values.reshape(self.shape[0], -1)

    @property
    def unpooled(self) -> Shape:
        return self.conv.shape(self.grid.shape)

    @cached_property
    def shape(self) -> Shape:
        return self.pool.shape(self.unpooled)

    def sums(self, tile: Shape) -> Shape:
        """The rows and columns of sums behind a tile of outputs."""
        axes = zip(tile, self.pool.stride, self.pool.kernel, strict=True)
        return tuple((outputs - 1) * stride + kernel for outputs, stride, kernel in axes)

    @cached_property
    def tiles(self) -> list[Pair]:
        """From the smallest: parts of a row, then bands of rows. Each evens out the last tile."""
        _, height, width = self.shape
        parts = sorted({(1, -(-width // n)) for n in range(1, width + 1)})
        tiles = parts + sorted({(-(-height // n), width) for n in range(1, height)})
        # A last tile moves back to fit, and would add to its own results.
        return [(h, w) for h, w in tiles if not (self.addend and (height % h or width % w))]

    def tile(self, room: int) -> Pair:
        """The largest whose sums fit these bytes."""
        fitting = [tile for tile in self.tiles if 4 * prod(self.sums(tile)) <= room]
        return fitting[-1] if fitting else self.tiles[0]

    @property
    def work(self) -> int:
        return 4 * prod(self.sums(self.tile(4 * self.least_sums)))

    def apply(self, x: Array, *others: Array) -> Array:
        # In float64 these sums are exact, and far faster.
        sums = self.conv.apply(x[:, self.grid.places] * float(self.spacing) - self.zero)
        sums = sums if self.pool == NO_POOL else self.pool.apply(sums)
        added = self.addend and others[0][:, self._planes(*self.addend[1:])] * self.addend.gain
        cells = self.rescale.apply(sums.astype(np.int64), 0 if added is None else added)
        return np.clip(cells, self.low, self.high)


@dataclass(frozen=True, eq=False)
class Draft:
    """A layer in real numbers, which the ops after it may still join."""

    x: View
    conv: ops.Conv
    pool: ops.Pool = NO_POOL
    low: float = -inf
    high: float = inf

    @property
    def is_clamped(self) -> bool:
        return (self.low, self.high) != (-inf, inf)

    def scaled(self, op: ops.Affine) -> "Draft":
        old, scale = self.conv.weights, op.scale.astype(np.float64)
        values = old.values * np.sign(scale).astype(np.int64).reshape(-1, 1, 1, 1)
        weights = Weights(values, old.step * np.abs(scale), old.bias * scale + op.shift)
        return replace(self, conv=replace(self.conv, weights=weights))

    def spread(self, op: ops.Spread) -> "Draft":
        """With a row of zeros for each channel that is put in."""
        old, rows = self.conv.weights, op.mask.cumsum() - 1
        step = old.step[rows] if len(old.step) > 1 else old.step
        values, bias = old.values[rows] * op.mask[:, None, None, None], old.bias[rows] * op.mask
        weights = replace(old, values=values, step=step, bias=bias)
        return replace(self, conv=replace(self.conv, weights=weights))

    def bounds(self) -> Array:
        """For each row, the largest that it could be, whatever the input."""
        weights, x = self.conv.weights, self.x
        largest = max(abs(cell - x.zero) for cell in x.buffer.limits) * x.scale
        sums = np.abs(weights.values).sum((1, 2, 3)) * weights.step.astype(np.float64) * largest
        return sums + np.abs(weights.bias)

    def step(self, y: View, at: int = 0, addend: View | None = None) -> Layer:
        x, (grid, conv) = self.x, _on_grid(self.conv, self.x)
        old = conv.weights
        # Padding stands for 0, so next to it the zero must come off each cell. Elsewhere the bias
        # takes it, and here what is left of it.
        spacing, zero = x.centring if conv.padded else (1, 0)
        largest = x.largest(spacing, zero)
        values, coarser = _summable(old.values, LIMIT // largest)
        bounds = np.abs(values).sum((1, 2, 3)) * largest
        factors = old.step.astype(np.float64) * coarser * x.scale / spacing / y.scale
        terms = old.bias.astype(np.float64) / y.scale
        terms -= values.sum((1, 2, 3)) * factors * (x.zero * spacing - zero)
        factors = np.where(bounds > 0, factors, (factors * (bounds > 0)).max())
        top = min(y.buffer.limits[1], OUTPUT_TOP)
        share = addend.scale / y.scale if addend else 0
        level = y.zero - share * (addend.zero if addend else 0)
        spare = abs(share) * (top + 1)
        rescale = Rescale.of(bounds, factors, terms, old.bias_step / y.scale, level, top, spare)
        conv = replace(conv, weights=Weights(values, np.ones(1), np.zeros(len(values))))
        clamp = y.cell(self.low), y.cell(self.high)
        layer = Layer(
            (x.buffer,), y.buffer, at, grid, spacing, zero, conv, self.pool, rescale, *clamp
        )
        if not addend:
            return layer
        added = Addend(round(share * 2**rescale.post), 0, layer.plane_pitch)
        return replace(layer, sources=(x.buffer, addend.buffer), addend=added)


def mean(channels: int, kernel: Pair = (1, 1)) -> ops.Conv:
    """Of each channel over a kernel. With none, it is a copy."""
    ones, step = np.ones((channels, 1, *kernel), np.int64), np.array([1 / prod(kernel)])
    return ops.Conv(Weights(ones, step, np.zeros(channels)), groups=channels)


def _on_grid(conv: ops.Conv, x: View) -> tuple[Grid, ops.Conv]:
    """Moves each column of weights to where its channel lies."""
    grid, channels = x.grid()
    if np.array_equal(channels, np.arange(grid.shape[0])):
        return grid, conv
    old = conv.weights.values
    values = np.zeros((len(old), grid.shape[0], *conv.kernel), np.int64)
    rows = len(old) // conv.groups
    for channel in np.flatnonzero(channels != NOWHERE):
        group, column = divmod(channel, old.shape[1])
        among = slice(group * rows, (group + 1) * rows)
        values[among, channels[channel]] += old[among, column]
    return grid, replace(conv, weights=replace(conv.weights, values=values), groups=1)


def _summable(values: Array, most: int) -> tuple[Array, int]:
    """The weights on a step so many times coarser that no row's magnitudes add up past `most`."""
    coarser, rounded = 1, values.astype(np.int64)
    while np.abs(rounded).sum((1, 2, 3)).max() > most:
        coarser *= 2
        rounded = np.rint(values / coarser).astype(np.int64)
    return rounded, coarser

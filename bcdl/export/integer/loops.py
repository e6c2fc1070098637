"""How C runs a layer: its row in the table of layers, and its loops, each made to measure."""

from math import prod
from typing import NamedTuple

import numpy as np

from bcdl.export.integer.layer import NO_POOL, Layer
from bcdl.graph import ops
from bcdl.graph.ops import Pair, Shape

_UNROLLED = 4  # the most sums that one turn of a loop adds to


class Axis(NamedTuple):
    """Of a layer's input, for a loop that must keep within it."""

    length: int
    pitch: int
    stride: int
    dilation: int
    jump: int  # from one output to the next
    before: int  # how far before the input the first sum starts


class Loop(NamedTuple):
    """Adds weight `k` times its inputs to a tile's sums. Layers with equal loops share one."""

    kind: np.dtype[np.integer]  # of the input's cells
    sums: Shape
    taps: Shape  # channels, and the kernel's height and width
    pitches: Shape  # in cells: of those three
    strides: Shape  # in cells: from one row, and one column, of sums to the next
    axes: tuple[Axis, ...]  # only where the layer, or another patch of it, reaches past its input
    spacing: int
    zero: int

    @property
    def unrolled(self) -> int:
        width = self.sums[1]
        return next(n for n in range(_UNROLLED, 0, -1) if width % n == 0)

    def quotient(self, divisor: int) -> str:
        """`k / divisor` in C. Small cores have no instruction that divides."""
        count = prod(self.taps)
        if divisor >= count:
            return "0"
        for shift in range(32):
            factor = -(-(1 << shift) // divisor)
            exact = (factor * divisor - (1 << shift)) * (count - 1) < 1 << shift
            if exact and factor * count < 1 << 32:
                return f"(index_t)((uint32_t)k * {factor}u >> {shift})"
        return f"k / {divisor}"


class PoolLoop(NamedTuple):
    op: ops.Pool
    within: Shape  # the rows and columns of sums that exist, if a window reaches past them

    @property
    def unrolled(self) -> bool:
        return prod(self.op.kernel) <= _UNROLLED and not self.within


def pool_of(layer: Layer) -> PoolLoop | None:
    within = layer.unpooled[1:] if is_ragged(layer) else ()
    return None if layer.pool == NO_POOL else PoolLoop(layer.pool, within)


def is_ragged(layer: Layer) -> bool:
    """Whether a pool's window reaches past the sums that exist."""
    needed = layer.sums(layer.shape[1:])
    return any(layer.pool.padding) or any(map(int.__gt__, needed, layer.unpooled[1:]))


def loop_of(layer: Layer, tile: Pair) -> Loop:
    conv, pool, grid = layer.conv, layer.pool, layer.grid
    axes = tuple(
        Axis(
            grid.shape[1 + i],
            grid.pitches[1 + i],
            conv.stride[i],
            conv.dilation[i],
            pool.stride[i] * conv.stride[i],
            pool.padding[i] * conv.stride[i] + conv.padding[i][0],
        )
        for i in (0, 1)
    )
    taps = (grid.shape[0], *conv.kernel)
    single = prod(conv.kernel) == 1  # then `k` is the channel, however many there are
    return Loop(
        layer.sources[0].kind,
        layer.sums(tile),
        (1, 1, 1) if single else taps,
        (grid.pitches[0], *(axis.pitch * axis.dilation for axis in axes)),
        tuple(axis.pitch * axis.stride for axis in axes),
        axes if conv.padded or is_ragged(layer) or layer.zero or layer.spacing > 1 else (),
        layer.spacing,
        layer.zero,
    )


def row_of(layer: Layer, tile: Pair) -> dict[str, int]:
    """A field that is the same in all layers becomes a constant, and its code goes if unused."""
    channels, height, width = layer.shape
    pool, loop, plane = layer.pool, loop_of(layer, tile), height * width
    cell = layer.sources[0].kind.itemsize
    down, across = (
        0 if loop.axes or tile[i] == layer.shape[1 + i] else cell * loop.strides[i] * pool.stride[i]
        for i in (0, 1)
    )
    grouped = layer.conv.groups > 1
    fields = {
        "channels": channels,
        "group_rows": grouped and channels // layer.conv.groups,
        "group_taps": grouped and layer.conv.weights.values[0].size,
        "height": height,
        "width": width,
        "tile_height": tile[0],
        "tile_width": tile[1],
        "down": down,
        "across": across,
        "sums": prod(loop.sums),
        "pitch": loop.sums[1] * (pool != NO_POOL),
        "outputs": prod(tile),
        "skip": (layer.plane_pitch - plane) * layer.target.kind.itemsize,
        "addend_skip": layer.addend.pitch - plane if layer.addend else 0,
        "low": layer.low,
        "high": layer.high,
    }
    return {name: int(value) for name, value in fields.items()}

"""A layer's quick schedule: a block of rows is decoded once, and meets every position.

The inputs of a few positions are gathered into columns of 16 bits, as in im2col. They are
interleaved in pairs, which is what a core with DSP instructions multiplies at once.
"""

from dataclasses import dataclass, field, fields
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from bcdl.export.footprint import narrowest
from bcdl.export.integer.cells import SHORT, WORD
from bcdl.export.integer.layer import NO_POOL, Layer
from bcdl.export.integer.loops import is_ragged
from bcdl.graph.ops import Shape
from bcdl.graph.weights import Array

COLUMNS = 4  # with more, a Cortex-M4 has too few registers
_TURN, _LONG_TURN = 4, 16  # taps in one turn of the inner loop
_LONG = 8 * _LONG_TURN  # a row of this many is worth padding to long turns


class Gather(NamedTuple):
    """Fills one column: for each row and column of the kernel, all channels of a group."""

    kind: np.dtype[np.integer]
    taps: Shape  # channels, and the kernel's height and width
    pitches: Shape
    dilation: Shape
    padded: tuple[bool, bool]
    width: int  # of the input, if it is padded at the sides
    spacing: int
    zero: int
    columns: int


class Multiply(NamedTuple):
    kind: np.dtype[np.integer]  # of the weights
    in_flash: bool
    columns: int
    turn: int
    pooled: bool


class Finish(NamedTuple):
    kind: np.dtype[np.integer]
    low: int
    high: int
    adds: bool
    columns: int  # 0 for as many as the table says


@dataclass(frozen=True, eq=False)
class Block(Layer):
    plain: bool = field(default=False, kw_only=True)  # its weights lie in flash as they are used
    effort: int = field(default=1, kw_only=True)  # the fewest decoded rows in a block

    @classmethod
    def of(cls, layer: Layer, effort: int, plain: bool = False) -> "Block":
        same = {each.name: getattr(layer, each.name) for each in fields(layer)}
        return cls(**same, plain=plain, effort=effort)

    @staticmethod
    def suits(layer: Layer) -> bool:
        cells = np.array(layer.sources[0].limits) * layer.spacing - layer.zero
        numbers = np.r_[cells, np.abs(layer.conv.weights.values).max()]
        return not is_ragged(layer) and bool((numbers.astype(SHORT) == numbers).all())

    @cached_property
    def matrix(self) -> Array:
        """A row for each output channel, as `multiply` reads it."""
        values = narrowest(np.append(self.conv.weights.values, -1))[:-1]
        values = values.reshape(self.conv.weights.values.shape).transpose(0, 2, 3, 1)
        depth, width = self.conv.weights.values.shape[1], self.conv.kernel[1]
        runs = values.reshape(len(values), -1, depth if depth > 1 else width)
        rows = padded(padded(runs, 2).reshape(len(values), -1), _TURN)
        rows = padded(rows, _LONG_TURN) if rows.shape[1] >= _LONG and not self.plain else rows
        if rows.itemsize == 1:  # a word's even bytes are widened together, and then its odd ones
            rows = rows.reshape(len(rows), -1, 2, 2).swapaxes(2, 3).reshape(rows.shape)
        return rows

    @property
    def coded(self) -> Array:
        return self.matrix[:, :0] if self.plain else self.matrix

    @property
    def stored(self) -> Array:
        """Its plain weights. An average has the same for each channel."""
        repeats = self.group_rows == 1 and not np.ptp(self.matrix.astype(int), axis=0).any()
        return self.matrix[: int(self.plain)] if repeats or not self.plain else self.matrix

    @property
    def group_rows(self) -> int:
        return self.shape[0] // self.conv.groups

    @property
    def columns(self) -> int:
        return COLUMNS if prod(self.shape[1:]) > 1 else 1

    @property
    def turn(self) -> int:
        return _TURN if self.matrix.shape[1] % _LONG_TURN else _LONG_TURN

    @property
    def work(self) -> int:
        # A plain row takes only its sums, gain and bias.
        rows = min(self.effort * (self.columns if self.plain else 1), self.group_rows)
        return self.column_bytes + rows * self._row_bytes

    def rows(self, room: int) -> int:
        """In a block that fits these bytes."""
        return min((room - self.column_bytes) // self._row_bytes, self.group_rows)

    @property
    def column_bytes(self) -> int:
        return self.columns * self.matrix.shape[1] * SHORT.itemsize

    @property
    def _row_bytes(self) -> int:
        return (2 + self.columns) * WORD.itemsize + self.coded[0].nbytes

    @property
    def functions(self) -> dict[str, Any]:
        """Layers with equal ones share them."""
        conv, columns, kind = self.conv, self.columns, self.target.kind
        down, across = map(any, conv.padding)
        down |= bool(self.pitch) and conv.kernel[0] > 1  # so that all patches share one function
        taps = conv.weights.values.shape[1:]
        geometry = self.grid.pitches, conv.dilation, (down, across), self.grid.shape[2] * across
        pooled = self.pool != NO_POOL
        return {
            "gather": Gather(
                self.sources[0].kind, taps, *geometry, self.spacing, self.zero, columns
            ),
            "multiply": Multiply(self.matrix.dtype, self.plain, columns, self.turn, pooled),
            "finish": Finish(kind, self.low, self.high, bool(self.addend), columns),
        }

    def row(self, room: int) -> dict[str, int]:
        """Its fields in the table of blocks, beside those of every layer."""
        conv, pool, (channels, height, width) = self.conv, self.pool, self.shape
        (top, _), (left, _) = conv.padding
        down, across = (a * b for a, b in zip(conv.stride, pool.stride, strict=True))
        group = conv.weights.values.shape[1] * self.grid.pitches[0] * self.sources[0].kind.itemsize
        return {
            "channels": channels,
            "rows": self.rows(room),
            "group_rows": self.group_rows,
            "group_bytes": group * (conv.groups > 1),
            "taps": self.matrix.shape[1],
            "cell_bytes": self.target.kind.itemsize,
            "row_bytes": self.matrix[0].nbytes * (not self.plain or len(self.stored) > 1),
            "wide": int(self.matrix.itemsize > 1 and not self.plain),
            "columns": self.columns,
            "column_words": self.column_bytes // WORD.itemsize,
            "lines": 0,
            "plane": height * width,
            "pitch": self.plane_pitch,
            "addend_pitch": self.addend.pitch if self.addend else 0,
            "height": self.grid.shape[1],
            "top": -top,
            "left": -left,
            "bottom": height * down - top,
            "right": width * across - left,
            "down": down,
            "across": across,
            "pool_height": pool.kernel[0] * conv.stride[0] * (pool != NO_POOL),
            "pool_width": pool.kernel[1] * conv.stride[1] * (pool != NO_POOL),
            "pool_down": conv.stride[0] * (pool != NO_POOL),
            "pool_across": conv.stride[1] * (pool != NO_POOL),
        }


def padded(values: Array, multiple: int) -> Array:
    return np.pad(values, [*[(0, 0)] * (values.ndim - 1), (0, -values.shape[-1] % multiple)])

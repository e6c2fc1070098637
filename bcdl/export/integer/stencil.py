"""A depthwise layer's quick schedule. No two of its rows read the same inputs, so columns would
not repay their gathering. A band of one channel's lines is copied, with its padding, and the
kernel slides over that."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from bcdl.export.integer.blocks import Block, Finish, padded
from bcdl.export.integer.cells import SHORT
from bcdl.export.integer.layer import NO_POOL, Layer
from bcdl.graph.ops import Shape
from bcdl.graph.weights import Array

_MOST_TAPS = 49  # each takes code of its own
_POSITIONS = 8  # in a band, for each unit of effort


class Band(NamedTuple):
    """Fills lines of `length` cells: `before` zeros, `copied` cells and then zeros."""

    kind: np.dtype[np.integer]
    pitches: Shape
    length: int
    before: int
    copied: int
    spacing: int
    zero: int


class Slide(NamedTuple):
    places: Shape  # of the kernel's taps in the band
    width: int  # of the outputs
    down: int
    across: int


@dataclass(frozen=True, eq=False)
class Stencil(Block):
    @staticmethod
    def suits(layer: Layer) -> bool:
        conv = layer.conv
        depthwise = conv.groups == layer.shape[0] and conv.weights.values.shape[1] == 1
        slides = prod(conv.kernel) <= _MOST_TAPS and prod(layer.shape[1:]) > 1
        return depthwise and slides and layer.pool == NO_POOL and Block.suits(layer)

    @cached_property
    def matrix(self) -> Array:
        return padded(self.conv.weights.values.reshape(self.shape[0], -1), 2).astype(SHORT)

    @property
    def lines(self) -> int:
        """Of the outputs in a band, which even out the last band."""
        _, height, width = self.shape
        return -(-height // -(-height // max(1, _POSITIONS * self.effort // width)))

    @property
    def columns(self) -> int:
        return self.lines * self.shape[2]

    @property
    def band(self) -> Shape:
        """The lines and cells that it reads."""
        axes = zip((self.lines, self.shape[2]), self.conv.stride, self.conv.span, strict=True)
        return tuple((outputs - 1) * stride + span for outputs, stride, span in axes)

    @property
    def column_bytes(self) -> int:
        return -(-prod(self.band) // 2) * 2 * SHORT.itemsize

    @property
    def functions(self) -> dict[str, Any]:
        conv, length, kind = self.conv, self.band[1], self.sources[0].kind
        before = min(conv.padding[1][0], length)
        line = length, before, min(self.grid.shape[2], length - before)
        pitches = np.array([length, 1])
        places = np.tensordot(pitches * conv.dilation, np.indices(conv.kernel), 1).ravel().tolist()
        return {
            "gather": Band(kind, self.grid.pitches[1:], *line, self.spacing, self.zero),
            "multiply": Slide(tuple(places), self.shape[2], *(pitches * conv.stride).tolist()),
            "finish": Finish(self.target.kind, self.low, self.high, bool(self.addend), 0),
        }

    def row(self, room: int) -> dict[str, int]:
        """One step across takes it to the next band."""
        row = super().row(room)
        steps = {"across": row["right"] - row["left"], "down": row["down"] * self.lines}
        return row | steps | {"lines": self.band[0]}

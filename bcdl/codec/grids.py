"""Where the entries of a mask or of a row of weights lie, such as the pixels of an image."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from bcdl.codec import LARGEST_TILE
from bcdl.graph.limits import MAX_CHANNELS
from bcdl.graph.ops import Activation, Conv, Mask, Reshape, Shape, Take
from bcdl.graph.program import Node, Program
from bcdl.graph.weights import Array

# (down, right, closeness): the later places that a nonzero weight informs.
_NEIGHBOURS = [
    *((0, 1, 3), (1, 0, 3), (1, -1, 2), (1, 1, 2)),
    *((0, 2, 1), (2, 0, 1), (1, -2, 1), (1, 2, 1), (2, -1, 1), (2, 1, 1)),
]
_LEAST_TILED = 8  # the height and width from which a grid may have tiles


class Grid(NamedTuple):
    """The entries' flat positions in a (channels, height, width) block."""

    shape: Shape
    positions: Array | range  # a range takes no memory, however large a file says that it is

    @classmethod
    def whole(cls, shape: Shape) -> "Grid":
        return cls((*shape, 1, 1)[:3], range(prod(shape)))

    @classmethod
    def of_tensor(cls, shape: Shape) -> "Grid":
        """For the rows of a weight of which only the shape is known."""
        _, columns, *kernel = shape
        return cls.whole((columns, prod(kernel[:-1]), prod(kernel[-1:])))

    @classmethod
    def of_layer(cls, program: Program, index: int) -> "Grid":
        layer, (source, *_) = program.nodes[index]
        if isinstance(layer, Conv):
            return cls.of_tensor(layer.weights.values.shape)
        return cls.behind(program.nodes, program.shapes, source)

    @classmethod
    def behind(cls, nodes: Sequence[Node], shapes: Sequence[Shape], value: int) -> "Grid":
        """For the channels of a value: the pixels or map positions they were flattened from."""
        masks: list[Mask] = []
        block = shapes[value][:1]
        while value and len(shapes[value]) == 1:
            op, inputs = nodes[value - 1]
            if not isinstance(op, Take | Activation):
                block = shapes[inputs[0]] if isinstance(op, Reshape) else block
                break
            masks += [op.mask] if isinstance(op, Take) else []
            value, block = inputs[0], shapes[inputs[0]]
        shape, positions = cls.whole(block)
        for mask in reversed(masks):
            positions = np.asarray(positions)[mask]
        return cls(shape, positions)

    @property
    def takes_tiles(self) -> bool:
        return min(self.shape[1:]) >= _LEAST_TILED and prod(self.shape) <= MAX_CHANNELS

    def places(self) -> tuple[list[int], list[int], list[tuple[int, int]]]:
        """Each entry's channel and its place in the block with margins, then the offset and
        closeness of each neighbour."""
        _, height, width = self.shape
        channel, y, x = np.unravel_index(self.positions, self.shape)
        place = (channel * (height + 2) + y) * (width + 2) + x
        offsets = [
            (down * (width + 2) + right, closeness)
            for down, right, closeness in _NEIGHBOURS
            if down < height and abs(right) < width
        ]
        return channel.tolist(), place.tolist(), offsets

    def tiles(self, side: int) -> "Tiles":
        if side == 1:
            return Tiles(1, self, slice(None), slice(None))
        channels, height, width = self.shape
        channel, y, x = np.unravel_index(self.positions, self.shape)
        shape = (channels, -(-height // side), -(-width // side))
        coarse = np.ravel_multi_index((channel, y // side, x // side), shape)
        positions, firsts, members = np.unique(coarse, return_index=True, return_inverse=True)
        return Tiles(side, Grid(shape, positions), firsts, members)

    def tiles_of(self, values: Array) -> "Tiles":
        """The largest within each of which every row has one value."""
        for side in range(LARGEST_TILE if self.takes_tiles else 1, 1, -1):
            tiles = self.tiles(side)
            if all(np.array_equal(row, row[tiles.firsts][tiles.members]) for row in _rows(values)):
                return tiles
        return self.tiles(1)


class Tiles(NamedTuple):
    """Squares of a grid whose entries share a value. At a side of 1, each entry is its own."""

    side: int
    grid: Grid  # of the tiles
    firsts: Array | slice  # an entry of each tile
    members: Array | slice  # each entry's tile

    def gathered(self, values: Array) -> Array:
        """One value for each tile of each row."""
        return values if self.side == 1 else _rows(values)[:, self.firsts].copy()

    def spread(self, values: Array, shape: Shape) -> Array:
        return np.ascontiguousarray(_rows(values)[:, self.members]).reshape(shape)


def _rows(values: Array) -> Array:
    return values.reshape(len(values), -1)

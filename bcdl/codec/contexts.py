"""The context model for weights and masks: what predicts a zero, a sign and a magnitude."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from bcdl.codec.coder import Coder, term, terms
from bcdl.graph.limits import MAX_MAGNITUDE, within
from bcdl.graph.ops import Activation, Mask, Reshape, Shape, Take
from bcdl.graph.program import Node
from bcdl.graph.weights import Array

# (down, right, closeness): the later places that a nonzero weight informs.
_NEIGHBOURS = [
    *((0, 1, 3), (1, 0, 3), (1, -1, 2), (1, 1, 2)),
    *((0, 2, 1), (2, 0, 1), (1, -2, 1), (1, 2, 1), (2, -1, 1), (2, 1, 1)),
]


class Grid(NamedTuple):
    """Where the entries of a row lie in a (channels, height, width) block, as flat positions."""

    shape: Shape
    positions: Array

    @classmethod
    def whole(cls, shape: Shape) -> "Grid":
        return cls((*shape, 1, 1)[:3], np.arange(prod(shape)))

    @classmethod
    def behind(cls, nodes: Sequence[Node], shapes: Sequence[Shape], value: int) -> "Grid":
        """For the channels of a value: the pixels or map positions they were flattened from."""
        masks: list[Mask] = []
        while value and len(shapes[value]) == 1:
            op, inputs = nodes[value - 1]
            if isinstance(op, Reshape) and len(shapes[inputs[0]]) == 3:
                shape, positions = cls.whole(shapes[inputs[0]])
                break
            if not isinstance(op, Take | Activation):
                shape, positions = cls.whole(shapes[value])
                break
            masks += [op.mask] if isinstance(op, Take) else []
            (value,) = inputs
        else:
            shape, positions = cls.whole(shapes[value][:1])
        for mask in reversed(masks):
            positions = positions[mask]
        return cls(shape, positions)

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


def code_mask(coder: Coder, mask: Mask, grid: Grid) -> Mask:
    channels, places, offsets = grid.places()
    overall, by_crowd, by_channel = term(2), terms(1), terms(0.5)
    crowd: dict[int, int] = {}
    bits = mask.tolist()
    for index, (channel, place) in enumerate(zip(channels, places, strict=True)):
        contexts = [overall]
        if offsets:
            contexts += [by_crowd[(crowd.get(place, 0) + 2) // 3], by_channel[channel]]
        bits[index] = coder.bit(contexts, bits[index])
        if bits[index]:
            for offset, closeness in offsets:
                crowd[place + offset] = crowd.get(place + offset, 0) + closeness
    return np.array(bits, bool)


def code_matrix(coder: Coder, key: int, matrix: Array, grid: Grid) -> Array:
    """Integer weights, a row at a time. `key` tells this layer's contexts from the others'."""
    channels, places, offsets = grid.places()
    has_blocks = bool(offsets) and grid.shape[0] > 1
    zero, zero_by_crowd = term(4), terms(0.25)
    zero_by_column = [term(0.375) for _ in places]
    sign, sign_by_lean = term(0.25), terms(0.5)
    size_by_column = [term(0.125) for _ in places]
    size_by_lean = terms(0.125)
    rows = matrix.tolist()
    for row in rows:
        zero_by_row, zero_by_block = term(0.5), terms(0.5)
        sign_by_row, size_by_row = term(0.0625), term(0.125)
        crowd: dict[int, int] = {}  # how many weights near each place are nonzero
        lean: dict[int, int] = {}  # and the sum of their signs
        for column, place in enumerate(places):
            value = row[column]
            contexts = [zero, zero_by_row, zero_by_column[column]]
            if offsets:
                contexts.append(zero_by_crowd[min(crowd.get(place, 0), 12)])
            if has_blocks:
                contexts.append(zero_by_block[channels[column]])
            if not coder.bit(contexts, value != 0):
                continue
            leaning = max(-4, min(lean.get(place, 0), 4))
            # A sign is coded against its neighbours', so both signs teach the same term.
            expected = -1 if leaning < 0 else 1
            contexts = [sign_by_lean[abs(leaning)]] if leaning else [sign, sign_by_row]
            agrees = coder.bit(contexts, value * expected > 0)
            direction = expected if agrees else -expected
            contexts = [size_by_row, size_by_column[column], size_by_lean[leaning * direction // 2]]
            size = 1 + coder.natural(("size", key), max(abs(value) - 1, 0), contexts)
            row[column] = direction * within("a weight", size, MAX_MAGNITUDE)
            for offset, closeness in offsets:
                crowd[place + offset] = crowd.get(place + offset, 0) + closeness
                lean[place + offset] = lean.get(place + offset, 0) + closeness * direction
    return np.array(rows, np.int32)

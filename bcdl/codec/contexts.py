"""The context model for weights and masks: what predicts a zero, a sign and a magnitude."""

from collections.abc import Hashable

import numpy as np

from bcdl.codec import LARGEST_TILE
from bcdl.codec.coder import Coder, term, terms
from bcdl.codec.grids import Grid, Tiles
from bcdl.graph.limits import MAX_MAGNITUDE, within
from bcdl.graph.ops import Mask
from bcdl.graph.weights import Array


def code_tiles(coder: Coder, grid: Grid, side: int) -> Tiles:
    if coder.version == 1 or not grid.takes_tiles:
        return grid.tiles(1)
    return grid.tiles(within("a tile's side", 1 + coder.natural("tile", side - 1), LARGEST_TILE))


def code_mask(coder: Coder, mask: Mask, grid: Grid) -> Mask:
    tiles = code_tiles(coder, grid, grid.tiles_of(mask[None]).side)
    channels, places, offsets = tiles.grid.places()
    overall, by_crowd, by_channel = term(2), terms(1), terms(0.5)
    crowd: dict[int, int] = {}
    bits = mask[tiles.firsts].tolist()
    for index, (channel, place) in enumerate(zip(channels, places, strict=True)):
        contexts = [overall]
        if offsets:
            contexts += [by_crowd[(crowd.get(place, 0) + 2) // 3], by_channel[channel]]
        bits[index] = coder.bit(contexts, bits[index])
        if bits[index]:
            for offset, closeness in offsets:
                crowd[place + offset] = crowd.get(place + offset, 0) + closeness
    return np.array(bits, bool)[tiles.members]


def code_matrix(coder: Coder, key: Hashable, matrix: Array, grid: Grid) -> Array:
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

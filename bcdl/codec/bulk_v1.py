"""Reads the large layers of format version 1: rANS on many lanes at once.

A layer's weights are bytes, in one plane or two. Each plane's histogram is in the adaptive
stream, and its symbols in the file's section of 16-bit words.
"""

import numpy as np

from bcdl.codec.coder import Decoder
from bcdl.errors import require
from bcdl.graph.limits import MAX_MAGNITUDE, within
from bcdl.graph.weights import Array

_PRECISION = 15
_TOTAL = 1 << _PRECISION
_FLOOR = 1 << 16  # a lane's state stays from here up to 2^32
_LANE_LENGTH = 2048


def read(coder: Decoder, words: Array, count: int) -> tuple[Array, Array]:
    """`count` weights, and the words that are left."""
    wide = coder.flag("wide")
    folded, words = _read_plane(coder, words, count)
    if wide:
        high, words = _read_plane(coder, words, count)
        folded |= high << 8
    within("a weight", (int(folded.max()) + 1) // 2, MAX_MAGNITUDE)
    # Unfolding in 16 bits halves the temporary arrays.
    return ((folded >> 1) ^ -(folded & 1)).view(np.int16).astype(np.int32), words


def _read_plane(coder: Decoder, words: Array, count: int) -> tuple[Array, Array]:
    frequencies = np.array([coder.natural("frequency") for _ in range(coder.raw(8) + 1)])
    require(frequencies.sum() == _TOTAL, "a histogram does not add up")
    starts = frequencies.cumsum() - frequencies
    symbol_at = np.arange(len(frequencies)).repeat(frequencies)

    # Symbol i belongs to lane i mod lanes, and zeros fill the last step.
    lanes = -(-count // _LANE_LENGTH)
    steps = -(-count // lanes)
    require(len(words) >= 2 * lanes, "the words end early")
    state = words[:lanes].astype(np.int64) << 16 | words[lanes : 2 * lanes]
    words = words[2 * lanes :]
    plane = np.empty((steps, lanes), np.uint16)
    for step in range(steps):
        slot = state & (_TOTAL - 1)
        plane[step] = symbols = symbol_at[slot]
        state = frequencies[symbols] * (state >> _PRECISION) + slot - starts[symbols]
        (hungry,) = np.nonzero(state < _FLOOR)
        require(len(words) >= len(hungry), "the words end early")
        state[hungry] = state[hungry] << 16 | words[: len(hungry)]
        words = words[len(hungry) :]
    require((state == _FLOOR).all(), "a lane does not end where it began")
    return plane.ravel()[:count], words

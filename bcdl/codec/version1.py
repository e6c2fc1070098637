"""Reads format version 1: a graph and class names, with its bulk words in front of the stream."""

from dataclasses import replace

import numpy as np

from bcdl.codec import table
from bcdl.codec.coder import Decoder
from bcdl.codec.numbers import code_layers
from bcdl.errors import require
from bcdl.graph import limits
from bcdl.graph.program import Program
from bcdl.graph.weights import Array
from bcdl.tasks.task import Task

_PRECISION = 15
_TOTAL = 1 << _PRECISION
_FLOOR = 1 << 16  # a lane's state stays from here up to 2^32
_LANE_LENGTH = 2048


def decode(body: bytes) -> tuple[Program, list[int]]:
    """The program and each layer's bytes, from what lies between the version and the checksum."""
    require(body[0] <= 1, "its header is invalid")
    start, count = (5, int.from_bytes(body[1:5], "little")) if body[0] else (1, 0)
    require(start + 2 * count < len(body), "the words end early")
    coder = LaneDecoder(body[start + 2 * count :], np.frombuffer(body, "<u2", count, start))
    program = table.code(coder)
    if coder.flag("named"):
        names = _names(coder, program.shapes[-1][0])
        program = replace(program, task=Task(names=names, probabilities=program.ends_in_softmax))
    program, layer_bytes = code_layers(coder, program)
    coder.finish()
    require(coder.taken == count, "words are left over")
    return program, layer_bytes


class LaneDecoder(Decoder):
    """Large layers are bytes, in one plane or two. Each plane's histogram is in the stream, and its
    symbols are in 16-bit words, coded by rANS on many lanes at once."""

    def __init__(self, content: bytes, words: Array) -> None:
        super().__init__(content, version=1)
        self.words, self.taken = words, 0

    @property
    def spent(self) -> int:
        return super().spent + 2 * self.taken

    def in_bulk(self, values: Array) -> Array:
        wide, folded = self.flag("wide"), self._plane(values.size)
        if wide:
            folded |= self._plane(values.size) << 8
        limits.within("a weight", (int(folded.max()) + 1) // 2, limits.MAX_MAGNITUDE)
        # Unfolding in 16 bits halves the temporary arrays.
        return ((folded >> 1) ^ -(folded & 1)).view(np.int16).astype(np.int32).reshape(values.shape)

    def _plane(self, count: int) -> Array:
        frequencies = np.array([self.natural("frequency") for _ in range(self.raw(8) + 1)])
        require(frequencies.sum() == _TOTAL, "a histogram does not add up")
        starts = frequencies.cumsum() - frequencies
        symbol_at = np.arange(len(frequencies)).repeat(frequencies)

        # Symbol i belongs to lane i mod lanes, and zeros fill the last step.
        lanes = -(-count // _LANE_LENGTH)
        state = self._take(lanes).astype(np.int64) << 16 | self._take(lanes)
        plane = np.empty((-(-count // lanes), lanes), np.uint16)
        for step in range(len(plane)):
            slot = state & (_TOTAL - 1)
            plane[step] = symbols = symbol_at[slot]
            state = frequencies[symbols] * (state >> _PRECISION) + slot - starts[symbols]
            (hungry,) = np.nonzero(state < _FLOOR)
            state[hungry] = state[hungry] << 16 | self._take(len(hungry))
        require((state == _FLOOR).all(), "a lane does not end where it began")
        return plane.ravel()[:count]

    def _take(self, count: int) -> Array:
        self.taken += count
        require(self.taken <= len(self.words), "the words end early")
        return self.words[self.taken - count : self.taken]


def _names(coder: Decoder, count: int) -> tuple[str, ...]:
    names, total = [], 0
    for _ in range(count):
        length = coder.natural("name")
        total = limits.within("bytes of names", total + length, limits.MAX_NAME_BYTES)
        letters = bytes(coder.natural("letter") for _ in range(length))
        names.append(letters.decode(errors="surrogatepass"))
    return tuple(names)

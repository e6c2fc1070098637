"""Range ANS in plain Python, for the platforms that constriction has no build for.

It has the part of constriction's interface that `bulk_stream` calls, and gives the same words.
docs/format-bulk.md has the arithmetic. A stream is one chain of states, so numpy cannot help.
"""

from bisect import bisect
from itertools import accumulate, repeat
from typing import Any, NamedTuple

import numpy as np

from bcdl.graph.weights import Array

TOTAL = 1 << 24  # the slots that a model shares out among its symbols


class Uniform(NamedTuple):
    size: int = 0  # or else each symbol comes with its own


class Categorical:
    """Each symbol gets one slot more than its share. The shares must be whole, and fill `TOTAL`."""

    def __init__(self, shares: Array, perfect: bool) -> None:
        self.widths: list[int] = (shares.astype(np.int64) + 1).tolist()
        self.starts = [0, *accumulate(self.widths)]


class AnsCoder:
    """A stack of 32-bit words. The top two are the state."""

    def __init__(self, words: Array) -> None:
        self._words: list[int] = words[:-2].tolist()
        self._state = int.from_bytes(words[-2:].astype("<u4").tobytes(), "little")

    def num_words(self) -> int:
        return len(self._words) + (self._state.bit_length() + 31) // 32

    def get_compressed(self) -> Array:
        top = [self._state & 0xFFFFFFFF, self._state >> 32]
        return np.array(self._words + top, np.uint32)[: self.num_words()]

    def encode_reverse(
        self, symbols: Array, model: Uniform | Categorical, sizes: Array | None = None
    ) -> None:
        if isinstance(model, Categorical):
            starts, widths = np.take(model.starts, symbols), np.take(model.widths, symbols)
        else:
            size = model.size if sizes is None else sizes
            starts = TOTAL // size * symbols
            widths = np.where(symbols == size - 1, TOTAL - starts, TOTAL // size)
        state, push = self._state, self._words.append
        for start, width in zip(starts[::-1].data, widths[::-1].data, strict=True):
            if state >> 40 >= width:
                push(state & 0xFFFFFFFF)
                state >>= 32
            state, offset = divmod(state, width)
            state = state << 24 | start + offset
        self._state = state

    def decode(self, model: Uniform | Categorical, count_or_sizes: Any = None) -> Any:
        if isinstance(model, Categorical):
            return np.frombuffer(self._symbols(model, count_or_sizes), np.uint8)
        if model.size:
            return self._numbers([model.size])[0]
        return np.array(self._numbers(count_or_sizes.tolist()), np.int32)

    def _numbers(self, sizes: list[int]) -> list[int]:
        state, words, numbers = self._state, self._words, []
        for size in sizes:
            slot, width = state & 0xFFFFFF, TOTAL // size
            number = slot // width
            if number >= size - 1:  # the last one takes what is left over
                number = size - 1
                state = (TOTAL - number * width) * (state >> 24) + (slot - number * width)
            else:
                state = width * (state >> 24) + slot % width
            if state < 1 << 32 and words:
                state = state << 32 | words.pop()
            numbers.append(number)
        self._state = state
        return numbers

    def _symbols(self, model: Categorical, count: int) -> bytes:
        state, words, symbols = self._state, self._words, []
        starts, ends, widths = model.starts, model.starts[1:], model.widths
        for _ in repeat(None, count):
            slot = state & 0xFFFFFF
            symbol = bisect(ends, slot)
            state = widths[symbol] * (state >> 24) + (slot - starts[symbol])
            if state < 1 << 32 and words:
                state = state << 32 | words.pop()
            symbols.append(symbol)
        self._state = state
        return bytes(symbols)

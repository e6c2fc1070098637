"""Runs of symbols, each with its own stored histogram, on an ANS coder.

A histogram is stored as the square roots of its counts, which is about as precisely as a count
is worth knowing. docs/format-bulk.md gives the arithmetic.
"""

from functools import lru_cache
from math import isqrt
from typing import Any

import numpy as np

from bcdl.codec.ans import TOTAL
from bcdl.errors import require
from bcdl.graph.weights import Array

try:
    import constriction
except ImportError:  # it has no build for Arm Linux or musl
    from bcdl.codec.ans import AnsCoder, Categorical, Uniform
else:
    AnsCoder = constriction.stream.stack.AnsCoder  # type: ignore[misc]
    Categorical = constriction.stream.model.Categorical  # type: ignore[misc]
    Uniform = constriction.stream.model.Uniform  # type: ignore[misc]

ALPHABET = 129  # symbol 0, and 64 pairs
_CACHED_SYMBOLS = 1 << 13  # are decoded at a time, so that they stay in the cache
_START = [0, 1]  # the words of the state 2^32, which a reader that runs out of words never ends on
_uniform = lru_cache(1 << 12)(Uniform)


class Writer:
    """Takes everything in reading order. ANS is a stack, so `finish` codes it backwards."""

    def __init__(self) -> None:
        self._steps: list[tuple[Array, Any, tuple[Array, ...]]] = []

    def number(self, size: int, value: int) -> None:
        """One of `size` equally likely numbers."""
        if size > 1:
            self._steps.append((np.array([value]), _uniform(size), ()))

    def numbers(self, sizes: Array, values: Array) -> None:
        self._steps.append((values, Uniform(), (sizes,)))

    def run(self, symbols: Array) -> None:
        counts = np.bincount(symbols, minlength=ALPHABET)
        mirrored = bool(_bits_each_way(counts[None]).argmin())
        roots = _roots(np.trim_zeros(_mirror(counts) if mirrored else counts, "b")).tolist()
        self.number(2, mirrored)
        self.number(ALPHABET // 2 + 1 if mirrored else ALPHABET, len(roots) - 1)
        left = len(symbols)
        for root in roots:
            self.number(isqrt(left) + 1, root)
            left -= root * root
        used, model = _model(roots, mirrored)
        if model:
            ranks = np.zeros(ALPHABET, np.uint8)
            ranks[used] = np.arange(len(used))
            self._steps.append((ranks.take(symbols), model, ()))

    def finish(self) -> bytes:
        coder = AnsCoder(np.array(_START, np.uint32))
        for symbols, model, parameters in reversed(self._steps):
            coder.encode_reverse(symbols.astype(np.int32), model, *parameters)
        return coder.get_compressed().astype("<u4").tobytes().rstrip(b"\0")


class Reader:
    def __init__(self, content: bytes) -> None:
        """`content` must not end on a zero byte."""
        words = np.frombuffer(content + bytes(-len(content) % 4), "<u4").astype(np.uint32)
        self._coder = AnsCoder(words)

    def number(self, size: int) -> int:
        return self._coder.decode(_uniform(size)) if size > 1 else 0

    def numbers(self, sizes: Array) -> Array:
        return self._coder.decode(Uniform(), sizes)

    def run(self, count: int, meanings: Array) -> Array:
        """`count` symbols, each replaced by its entry in `meanings`."""
        mirrored = bool(self.number(2))
        roots, left = [], count
        for _ in range(self.number(ALPHABET // 2 + 1 if mirrored else ALPHABET) + 1):
            roots.append(self.number(isqrt(left) + 1))
            left -= roots[-1] ** 2
        require(self._coder.num_words() >= len(_START), "the bulk bytes end early")
        require(roots[-1], "a histogram ends on an unused symbol")
        used, model = _model(roots, mirrored)
        if not model:
            return meanings[used].repeat(count)
        table, values = meanings.take(used), np.empty(count, meanings.dtype)
        for start in range(0, count, _CACHED_SYMBOLS):
            part = values[start : start + _CACHED_SYMBOLS]
            table.take(self._coder.decode(model, len(part)), out=part, mode="wrap")  # unbuffered
        return values

    def finish(self) -> None:
        require(self._coder.num_words() >= len(_START), "the bulk bytes end early")
        require(self._coder.get_compressed().tolist() == _START, "bulk bytes are left over")


def bits(counts: Array, stride: int = 1) -> float:
    """What runs would take, from a row of counts for each, taken from every `stride`th symbol."""
    return float(_bits_each_way(counts, stride).min(axis=0).sum())


def _bits_each_way(counts: Array, stride: int = 1) -> Array:
    """(2, runs): with a plain histogram, and with a mirrored one, whose signs take a bit each."""
    signs = stride * counts[:, 1:].sum(axis=1)
    mirrored = _bits(_mirror(counts), stride) + signs + np.log2(ALPHABET // 2 + 1)
    return 1 + np.stack([_bits(counts, stride) + np.log2(ALPHABET), mirrored])


def _bits(counts: Array, stride: int) -> Array:
    counts = stride * counts[:, : np.flatnonzero(counts.any(axis=0))[-1] + 1]
    roots = _roots(counts)
    weights = roots * (roots + 1)
    symbols = counts * np.log2(weights.sum(axis=1, keepdims=True) / np.maximum(weights, 1))
    left = counts.sum(axis=1, keepdims=True) - (roots**2).cumsum(axis=1) + roots**2
    stored = counts[:, ::-1].cumsum(axis=1)[:, ::-1] > 0
    # A sample fits its own histogram too well, by half a nat for each free count (Miller's rule).
    overfit = (stride - 1) * (np.count_nonzero(counts, axis=1) - 1) / np.log(4)
    return (symbols + stored * np.log2(_roots(left) + 1)).sum(axis=1) + overfit


def _roots(counts: Array) -> Array:
    return np.sqrt(counts).astype(np.int64)


def _mirror(counts: Array) -> Array:
    """The count of symbol 0, then those of each pair together."""
    return np.concatenate([counts[..., :1], counts[..., 1::2] + counts[..., 2::2]], axis=-1)


def _model(roots: list[int], mirrored: bool) -> tuple[list[int], Any]:
    """The symbols that can occur, and their model, unless there is only one. A large file has
    thousands of these short lists, for which numpy is slower."""
    weights = [root * (root + 1) for root in roots]  # the middle of the counts with this root
    if mirrored:
        weights = [2 * weights[0], *(weight for weight in weights[1:] for _ in "+-")]
    used = [symbol for symbol, weight in enumerate(weights) if weight]
    if len(used) == 1:
        return used, None
    # constriction gives each symbol one slot, and scales its argument to fill the free ones.
    # Whole numbers that already fill them are scaled by exactly 1, so nothing is rounded.
    free, total = TOTAL - len(used), sum(weights)
    shares = [weights[symbol] * free // total for symbol in used]
    shares[0] += free - sum(shares)
    return used, Categorical(np.array(shares, np.float64), perfect=False)

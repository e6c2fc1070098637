"""The encoder's choices for a bulk matrix: a centre, and classes for its rows and columns.

A line, which is a row or a column, has two traits: its scale, the logarithm of its mean size,
and its lean, that of its positive weights' sum over its negative ones'. Finer classes of a trait
predict better, and take more to store. The search prices both, on a sample of the weights.
"""

from collections.abc import Callable
from functools import cache, partial
from math import gcd, inf, log
from typing import NamedTuple

import numpy as np

from bcdl.codec.bulk_stream import ALPHABET, bits
from bcdl.codec.bulk_tokens import SPAN, tokens_of
from bcdl.graph.weights import Array

_LEANS = 2 * ALPHABET  # more than any sum of two lean classes
_SAMPLE_NONZEROS = 1 << 15  # leaves an error of about 0.5%
_MAX_STRIDE = 24  # larger matrices have more groups, and so need larger samples
_SPARSE = 1 / 3  # with more nonzeros, sampling errors would swamp the count of zeros
_BLOCK_WEIGHTS = 1 << 16  # as doubles, these stay in the cache
_SHORTEST_LINE = 8  # in shorter ones, a class costs more than it can save
_REACH = 40  # classes on either side of the median line's
_FINEST = (2, 8)  # the narrowest classes of scale and of lean, in 16ths of a doubling
_OFF = 6  # each level doubles that width, and at this one all lines share a class
# A reader takes as long over a group, and over a block, as over this many weights.
_GROUP_DELAY, _BLOCK_DELAY = 4000, 300
_TIME_SHARE, _SLOW = 0.03, 1 << 19  # of the bytes is paid to halve the time, from this many weights

Levels = tuple[int, ...]  # for the rows' scale, the columns' scale, the rows' lean, the columns'


class Classes(NamedTuple):
    """For each line of one axis. Scale 0 marks an empty line: all its weights are the centre."""

    scale: Array
    lean: Array  # for the lines that are not empty

    @property
    def labels(self) -> Array:
        """For the lines that are not empty. A weight's group is its row's plus its column's."""
        return self.scale[self.scale > 0].astype(np.int32) * _LEANS + self.lean


class Plan(NamedTuple):
    centre: int
    rows: Classes
    columns: Classes
    bits: float  # an estimate, of all these and the weights


def max_blocks(weights: int) -> int:
    """A reader handles pairs of row and column labels one at a time, so their number is limited."""
    return 256 + weights // 128


def choose(matrix: Array, thorough: bool = True) -> Plan:
    """Unless `thorough`, each trait is only tried at its likeliest width."""
    centre = _centre(matrix)
    if centre:
        matrix = matrix - centre
    row_sums, column_sums = _sums(matrix)
    rows, columns = _Axis(row_sums, matrix.shape[1]), _Axis(column_sums, len(matrix))
    sample = _Sample(matrix, rows.filled, columns.filled)

    @cache
    def plan(levels: Levels) -> Plan:
        units = min(levels[:2]), min(levels[2:])
        classes = rows.classes(levels[::2], units), columns.classes(levels[1::2], units)
        counts = [np.bincount(run, minlength=ALPHABET) for axis in classes for run in axis]
        side = bits(np.array([run for run in counts if run.any()]))
        return Plan(centre, *classes, side + 16 * bool(centre) + sample.bits(*classes))

    def price(levels: Levels, trait: int, level: int) -> float:
        tried = plan((*levels[:trait], level, *levels[trait + 1 :]))
        if matrix.size < _SLOW or tried.bits == inf:
            return tried.bits
        return tried.bits * (1 + _delay(tried) / matrix.size) ** (_TIME_SHARE / log(2))

    levels = [_OFF] * 4
    lengths = int(columns.filled.sum()), int(rows.filled.sum())
    for trait, length in enumerate(2 * lengths if min(lengths) > 1 else ()):
        if length >= _SHORTEST_LINE:
            price_at = partial(price, tuple(levels), trait)
            # Four times the length halves the noise in a trait, and so the width that pays.
            level = min(max(7 - length.bit_length() // 2, 1), 3)
            if thorough or price_at(level) == inf:
                level = _descend(price_at, level)
            levels[trait] = min(_OFF, level, key=price_at)
    return plan(tuple(levels))


def _delay(plan: Plan) -> int:
    """The time that a reader spends on groups and blocks, in weights."""
    blocks = np.add.outer(_ranked(plan.rows.labels)[0], _ranked(plan.columns.labels)[0])
    return _GROUP_DELAY * len(np.unique(blocks)) + _BLOCK_DELAY * blocks.size


def _descend(price: Callable[[int], float], level: int) -> int:
    """The cheapest level downhill from this one."""
    way = -1 if price(level - 1) <= price(level) < inf else 1
    while 0 <= level + way < _OFF and price(level + way) <= price(level):
        level += way
    return level


def _centre(matrix: Array) -> int:
    """The median, if the weights gather round it and not round zero, as a norm's gains do."""
    some = np.sort(matrix.flat[:: _coprime(matrix.size >> 10, matrix.shape[1])])
    median = int(some[len(some) // 2])
    return median if 2 * np.abs(some - median).sum() < np.abs(some).sum() else 0


def _coprime(stride: int, columns: int) -> int:
    """A stride of at most this, or 1, that visits every column."""
    return next((k for k in range(stride, 1, -1) if gcd(k, columns) == 1), 1)


def _sums(matrix: Array) -> tuple[Array, Array]:
    """The sums of sizes and of values, for the rows and for the columns.

    In a column's sums, large rows count for less, or they would drown the others. All terms are
    whole numbers, so the doubles are exact, in whatever order BLAS adds them.
    """
    height, width = matrix.shape
    rows, columns, ones = np.empty((2, height)), np.zeros((2, width)), np.ones(width)
    step = max(_BLOCK_WEIGHTS // width, 1)
    for start in range(0, height, step):
        values = matrix[start : start + step].astype(np.float64)
        sizes = np.abs(values)
        rows[:, start : start + step] = totals = sizes @ ones, values @ ones
        say = np.ceil(256 * width / (totals[0] + width))
        columns += say @ sizes, say @ values
    return rows, columns


def _log(ratio: Array) -> Array:
    """16 log2(ratio), rounded down, by products alone: the same on every machine."""
    for _ in range(4):
        ratio = ratio * ratio
    return np.frexp(ratio)[1] - 1


class _Axis:
    def __init__(self, sums: Array, length: int) -> None:
        sizes, values = sums
        self.filled = (sizes > 0) | (length < _SHORTEST_LINE)
        sizes, values = sizes[self.filled].clip(1), values[self.filled]
        # The extra sixteenth keeps the lean finite where all weights have one sign.
        traits = _log(sizes), _log((sizes * 17 / 16 + values) / (sizes * 17 / 16 - values))
        self.traits = [trait - int(np.median(trait)) if len(trait) else trait for trait in traits]

    def classes(self, levels: Levels, units: Levels) -> Classes:
        """Both axes count in the finer one's widths, `units`, so that their classes add up."""
        scale = self.filled.astype(np.uint8)
        scale[self.filled] += self._rounded(0, levels[0], units[0])
        return Classes(scale, self._rounded(1, levels[1], units[1]))

    def _rounded(self, trait: int, level: int, unit: int) -> Array:
        values, width = self.traits[trait], _FINEST[trait] << level
        if level == _OFF:
            return np.zeros(len(values), np.uint8)
        classes = ((values + width // 2) // width << level - unit).clip(-_REACH, _REACH)
        return (classes - classes.min()).astype(np.uint8)


class _Sample:
    """Evenly spaced weights of the lines that are not empty. Of a sparse matrix it holds only
    nonzero ones, since the zeros are what they leave of each group."""

    def __init__(self, matrix: Array, rows: Array, columns: Array) -> None:
        self.weights, nonzeros = matrix.size, int(np.count_nonzero(matrix))
        self.stride = _coprime(min(nonzeros // _SAMPLE_NONZEROS, _MAX_STRIDE), len(columns))
        self.sparse = nonzeros <= _SPARSE * rows.sum() * columns.sum()
        values = matrix.ravel()[:: self.stride]
        places = np.flatnonzero(values != 0) if self.sparse else np.arange(len(values))
        row, column = np.divmod(places * self.stride, len(columns))
        kept = rows[row] & columns[column]
        self.rows, self.columns = rows.cumsum()[row[kept]] - 1, columns.cumsum()[column[kept]] - 1
        self.tokens = tokens_of(values[places[kept]])
        self.low_bits = self.stride * float(np.log2(SPAN).take(self.tokens).sum())
        self.alphabet = (int(self.tokens.max(initial=0)) + 1) | 1

    def bits(self, rows: Classes, columns: Classes) -> float:
        if not len(self.tokens):
            return 0
        row_labels, row_ranks, heights = _ranked(rows.labels)
        column_labels, column_ranks, widths = _ranked(columns.labels)
        if len(heights) * len(widths) > max_blocks(self.weights):
            return inf
        groups, by_block, _ = _ranked(np.add.outer(row_labels, column_labels).ravel())
        blocks = (row_ranks * len(widths)).take(self.rows) + column_ranks.take(self.columns)
        cells = (by_block * self.alphabet).take(blocks) + self.tokens
        counts = np.bincount(cells, minlength=len(groups) * self.alphabet).reshape(len(groups), -1)
        if self.sparse:
            sizes = np.bincount(by_block, np.outer(heights, widths).ravel()) / self.stride
            counts[:, 0] = (sizes.round() - counts.sum(axis=1)).clip(0)
        return self.low_bits + bits(counts[counts.any(axis=1)], self.stride)


def _ranked(labels: Array) -> tuple[Array, Array, Array]:
    """What `np.unique` gives with its inverse and counts, without its sorting."""
    counts = np.bincount(labels)
    distinct = np.flatnonzero(counts > 0)
    ranks = np.empty_like(counts)
    ranks[distinct] = np.arange(len(distinct))
    return distinct, ranks.take(labels), counts[distinct]

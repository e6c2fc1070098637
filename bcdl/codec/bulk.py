"""The coder for matrices too large for the context model. docs/format-bulk.md specifies it.

Each row and column has a class for its scale and one for its lean to either sign. Weights whose
row's and column's classes have the same sums are alike, so they form a group, which is coded
with a histogram of its own in one call of the coder.
"""

from collections import defaultdict
from itertools import pairwise
from math import comb, prod

import numpy as np

from bcdl.codec import bulk_kernels as kernels
from bcdl.codec.bulk_plan import Classes, Plan, choose, max_blocks
from bcdl.codec.bulk_stream import ALPHABET, Reader, Writer, bits
from bcdl.codec.bulk_tokens import EXACT, FIRST, SPAN, tokens_of
from bcdl.errors import require
from bcdl.graph.limits import MAX_MAGNITUDE, within
from bcdl.graph.weights import Array

# Shorter content is padded, so that a few forged bytes cannot ask for a huge matrix.
_MAX_WEIGHTS_PER_BYTE = 512
_FIXED_BYTES = 4.6  # the state that ANS starts from, and on average half a byte at its end
_CACHED_WEIGHTS = 1 << 16  # are put in order at a time, so that they stay in the cache
_CENTRES = 2 * MAX_MAGNITUDE + 1
_COEFFICIENTS = np.array([(k + 1) // 2 if k % 2 else -k // 2 for k in range(ALPHABET)], np.int32)

Block = tuple[slice, slice]


def encode(values: Array) -> bytes:
    """Integers of shape (rows, columns), or (rows, channels, *kernel), which predicts better.
    The bytes hold all but that shape."""
    if not values.size:
        return b""
    within("a weight", _largest(values), MAX_MAGNITUDE)
    writer = Writer()
    coefficients, matrix, plan = _choose(values, thorough=True)
    if kernels.taps_of(values.shape) > 1:
        writer.number(2, len(coefficients) > 0)
    if len(coefficients):
        writer.run(coefficients)
    _write_matrix(writer, matrix, plan)
    return writer.finish().ljust(_least_bytes(values.size), b"\0")


def estimate(values: Array) -> float:
    """The length of `encode(values)`, from a shorter search. It is usually within 1%, and can be
    5% over for a very uneven matrix."""
    if not values.size:
        return 0
    *_, plan = _choose(values, thorough=False)
    return max(_FIXED_BYTES + plan.bits / 8, _least_bytes(values.size))


def decode(content: bytes | memoryview, shape: tuple[int, ...]) -> Array:
    """The int32 array of this shape that takes exactly these bytes."""
    check_length(content, shape)
    least, stream = _least_bytes(prod(shape)), bytes(content).rstrip(b"\0")
    require(len(content) == (max(len(stream), least) if least else 0), "bulk bytes are left over")
    if not least:
        return np.zeros(shape, np.int32)
    reader, taps = Reader(stream), kernels.taps_of(shape)
    predicted = taps > 1 and reader.number(2)
    coefficients = reader.run(comb(taps, 2), _COEFFICIENTS) if predicted else None
    values = _read_matrix(reader, shape[0], prod(shape[1:])).reshape(shape)
    reader.finish()
    if coefficients is not None:
        values = kernels.restore(values, coefficients)
    return np.ascontiguousarray(values, np.int32)


def check_length(content: bytes | memoryview, shape: tuple[int, ...]) -> None:
    require(len(content) >= _least_bytes(prod(shape)), "the bulk bytes end early")


def _choose(values: Array, thorough: bool) -> tuple[Array, Array, Plan]:
    """The symbols of the kernels' coefficients, if they pay; the matrix to code; its plan."""
    matrix = np.ascontiguousarray(values, np.int32).reshape(len(values), -1)
    options = [(np.zeros(0, np.int32), matrix, choose(matrix, thorough))]
    if kernels.taps_of(values.shape) > 1:
        coefficients = kernels.fit(values)
        matrix = kernels.residuals(values, coefficients).reshape(matrix.shape)
        if _largest(matrix) <= MAX_MAGNITUDE:
            symbols = 2 * np.abs(coefficients) - (coefficients > 0)
            side = bits(np.bincount(symbols, minlength=ALPHABET)[None])
            plan = choose(matrix, thorough)
            options.append((symbols, matrix, plan._replace(bits=plan.bits + side)))
    return min(options, key=lambda option: option[-1].bits)


def _write_matrix(writer: Writer, matrix: Array, plan: Plan) -> None:
    centre, rows, columns, _ = plan
    writer.number(2, centre != 0)
    if centre:
        writer.number(_CENTRES, centre + MAX_MAGNITUDE)
    for classes in (*rows, *columns):
        if len(classes):
            writer.run(classes)
    ordered = matrix.astype(np.int16).take(_order(rows), axis=0).take(_order(columns), axis=1)
    for blocks in _groups(rows, columns, matrix.size):
        values = np.concatenate([ordered[block] for block in blocks], axis=None, dtype=np.int32)
        values -= centre
        tokens = tokens_of(values)
        writer.run(tokens)
        for part, kinds in zip(_parts(values), _parts(tokens), strict=True):
            if len(wide := np.flatnonzero(kinds > 2 * EXACT)):
                writer.numbers(SPAN[kinds[wide]], np.abs(part[wide] - FIRST[kinds[wide]]))


def _read_matrix(reader: Reader, height: int, width: int) -> Array:
    centre = reader.number(_CENTRES) - MAX_MAGNITUDE if reader.number(2) else 0
    rows, columns = _read_classes(reader, height), _read_classes(reader, width)
    # One more row and column, which stay at the centre, stand for all the empty ones.
    ordered = np.full((len(rows.lean) + 1, len(columns.lean) + 1), centre, np.int16)
    for blocks in _groups(rows, columns, height * width):
        targets = [ordered[block] for block in blocks]
        values = _read_values(reader, sum(target.size for target in targets), centre)
        for target in targets:
            target[:] = values[: target.size].reshape(target.shape)
            values = values[target.size :]
    matrix = np.empty((height, width), np.int32)
    down, across, step = _places(rows), _places(columns), 1 + _CACHED_WEIGHTS // width
    for start in range(0, height, step):
        part = slice(start, start + step)
        matrix[part] = ordered.take(down[part], axis=0).take(across, axis=1, mode="wrap")
    return matrix


def _read_classes(reader: Reader, lines: int) -> Classes:
    symbols = np.arange(ALPHABET, dtype=np.uint8)
    scale = reader.run(lines, symbols)
    filled = int(np.count_nonzero(scale))
    return Classes(scale, reader.run(filled, symbols) if filled else symbols[:0])


def _read_values(reader: Reader, count: int, centre: int) -> Array:
    values = reader.run(count, FIRST)
    if centre or _largest(values) > EXACT:
        for part in _parts(values):
            wide = np.flatnonzero(np.abs(part) > EXACT)
            first = part[wide]
            part[wide] += np.sign(first) * reader.numbers(SPAN[tokens_of(first)])
        values += centre
        within("a weight", _largest(values), MAX_MAGNITUDE)
    return values


def _parts(group: Array) -> list[Array]:
    """Views, as a group may be most of a large table, and each step on it takes a copy."""
    return np.split(group, range(_CACHED_WEIGHTS, len(group), _CACHED_WEIGHTS))


def _largest(values: Array) -> int:
    return max(int(values.max()), -int(values.min()))


def _least_bytes(weights: int) -> int:
    return -(-weights // _MAX_WEIGHTS_PER_BYTE)


def _order(classes: Classes) -> Array:
    """The lines that are not empty, by label."""
    return np.flatnonzero(classes.scale)[classes.labels.argsort(kind="stable")]


def _places(classes: Classes) -> Array:
    """Where each line is in that order. The empty ones are just past its end."""
    places = np.full(len(classes.scale), len(classes.lean))
    places[_order(classes)] = np.arange(len(classes.lean))
    return places


def _groups(rows: Classes, columns: Classes, weights: int) -> list[list[Block]]:
    """With the lines in order, each pair of labels is a block, and a group is a list of them."""
    row_spans, column_spans = _spans(rows), _spans(columns)
    within("blocks", len(row_spans) * len(column_spans), max_blocks(weights))
    groups = defaultdict(list)
    for row_label, row_span in row_spans:
        for column_label, column_span in column_spans:
            groups[row_label + column_label].append((row_span, column_span))
    return [groups[label] for label in sorted(groups)]


def _spans(classes: Classes) -> list[tuple[int, slice]]:
    labels, counts = np.unique(classes.labels, return_counts=True)
    spans = [slice(*ends) for ends in pairwise([0, *counts.cumsum().tolist()])]
    return list(zip(labels.tolist(), spans, strict=True))

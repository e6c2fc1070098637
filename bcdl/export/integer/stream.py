"""The layers' numbers as a stream of bits, which C reads from flash with no table in RAM.

A row starts with its gain, its bias and its count of nonzero weights. Each is stored as its excess
over the layer's least, in as many bits as the largest needs. Then come two Rice codes for each of
those weights: the zeros before it, and its value. Bits fill 32-bit words from the highest.
"""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from bcdl.export.integer.layer import Layer
from bcdl.graph.weights import Array

# C skips a gap's zeros eight at a time. What is left of a weight must fit one read of 32 bits.
_ROOM = 32 - 8 - 1
# Of a row's first three numbers, and of the low bits, which a Rice code stores plainly.
_WIDTHS = ("gain_bits", "bias_bits", "count_bits", "gap_bits", "value_bits")


class Coded(NamedTuple):
    bits: Array
    fields: dict[str, int]  # that tell C how to read them. A layer that `repeats` stores one row


class Streams:
    """Codes each layer once, however many patches and schedules it is in."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Coded] = {}

    def coded(self, layer: Layer) -> Coded:
        key = layer.rescale, type(layer), layer.coded.shape
        if key not in self._known:
            self._known[key] = _coded(layer)
        return self._known[key]

    def joined(self, layers: Iterable[Layer]) -> tuple[Array, dict[Layer, dict[str, int]]]:
        """The stream, and the fields of each layer."""
        parts: list[Array] = []
        starts, fields = {}, {}
        for layer in layers:
            coded = self.coded(layer)
            if layer.rescale not in starts:
                starts[layer.rescale] = sum(map(len, parts))
                parts.append(coded.bits)
            fields[layer] = {"start": starts[layer.rescale], **coded.fields}
        stream = np.concatenate(parts)
        stream = np.pad(stream, (0, 64 - len(stream) % 32))  # C reads two words at a time
        return np.packbits(stream).view(">u4").astype(np.uint32), fields


def _coded(layer: Layer) -> Coded:
    rescale, matrix = layer.rescale, layer.coded.astype(np.int64)
    gains, biases = rescale.gains // rescale.gain_unit, rescale.biases
    heads = np.c_[gains - gains.min(), biases - biases.min(), np.count_nonzero(matrix, 1)]
    repeats = len(gains) > 1 and not np.ptp(np.c_[heads, matrix], axis=0).any()
    pairs = [_pairs(row) for row in (matrix[:1] if repeats else matrix)]
    head_widths = [int(largest).bit_length() for largest in heads.max(0)]
    gap, value = pair_widths = _rice_widths(*np.concatenate(pairs).T)
    bits: list[Array] = []
    for head, row in zip(heads, pairs, strict=False):
        numbers = zip(head, head_widths, strict=True)
        bits += [number >> np.arange(width)[::-1] & 1 for number, width in numbers]
        bits.append(_rice(row.ravel(), np.tile(pair_widths, len(row))))
    fields = {
        "repeats": repeats,
        **dict(zip(_WIDTHS, (*head_widths, *pair_widths), strict=True)),
        "gap_shift": 31 - gap,
        "value_shift": 31 - value,
        "fixed_bits": gap + value + 3,
        "pre": rescale.pre,
        "gain": rescale.gains.min(),
        "gain_unit": rescale.gain_unit if head_widths[0] else 0,
        "unit": rescale.unit,
        "offset": rescale.offset + rescale.biases.min() * rescale.unit,
        "post": rescale.post,
        "addend_gain": layer.addend.gain if layer.addend else 0,
    }
    return Coded(np.concatenate(bits).astype(np.uint8), {k: int(v) for k, v in fields.items()})


def _pairs(row: Array) -> Array:
    """Gaps and values. The values -1, 1, -2, 2, ... become 0, 1, 2, 3, ..."""
    columns = np.flatnonzero(row)
    values = row[columns]
    return np.c_[np.diff(columns, prepend=-1) - 1, 2 * np.abs(values) - 2 + (values > 0)]


def _rice_widths(gaps: Array, values: Array) -> tuple[int, int]:
    def lengths(numbers: Array) -> list[int]:
        return [int((numbers >> width).sum()) + width * len(numbers) for width in range(_ROOM)]

    of_gaps, of_values, largest = lengths(gaps), lengths(values), int(values.max(initial=0))
    fitting = (
        (gap, value)
        for value in range(_ROOM)
        for gap in range(_ROOM - value - (largest >> value) + 1)
        if gap < _ROOM
    )
    return min(fitting, key=lambda widths: of_gaps[widths[0]] + of_values[widths[1]])


def _rice(numbers: Array, widths: Array) -> Array:
    """The high part as that many zeros and a one, then the low bits."""
    lengths = (numbers >> widths) + 1 + widths
    ends = np.cumsum(lengths)
    bits = np.zeros(lengths.sum(), np.uint8)
    bits[ends - widths - 1] = 1
    for bit in range(widths.max(initial=0)):
        bits[ends[widths > bit] - 1 - bit] = numbers[widths > bit] >> bit & 1
    return bits

"""How raw values become the caller's cells, and what those cells stand for."""

from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import numpy as np

from bcdl.export.integer.cells import BYTE, SHORT, View
from bcdl.export.integer.layer import Draft
from bcdl.export.memory import Buffer
from bcdl.graph import ops
from bcdl.graph.program import Program, Range
from bcdl.graph.ranges import entry_lines
from bcdl.graph.weights import Array, Weights, along_channels

_SLACK = 16  # a channel keeps the common scale, and so its weights, down to this share of it
_FINEST = 128  # the largest weight of a row that must be rounded again


@dataclass(frozen=True, eq=False)
class Features:
    """The value `x * shares + centres`, with both by channel. Shares are powers of two, up to 1."""

    x: View
    shares: Array
    centres: Array

    def taken(self, op: ops.Take) -> "Features":
        x = replace(self.x, places=self.x.places[op.mask])
        return Features(x, self.shares[op.mask], self.centres[op.mask])

    def read_by(self, conv: ops.Conv) -> Draft:
        """Its weights take the shares, and its bias the centres."""
        old = conv.weights
        shares, centres = (conv.by_row(v)[:, :, None, None] for v in (self.shares, self.centres))
        step, values = old.step.astype(np.float64), old.values * shares
        bias = old.bias + step * (old.values * centres).sum((1, 2, 3))
        largest = np.abs(values).max((1, 2, 3))
        finer = np.exp2(np.ceil(np.log2(_FINEST / np.where(largest, largest, _FINEST))))
        finer = finer.clip(1, 1 / self.shares.min())
        values = np.rint(values * along_channels(finer, 4)).astype(np.int64)
        return Draft(self.x, replace(conv, weights=Weights(values, step / finer, bias)))


class Input(NamedTuple):
    """A cell is `raw * gains + offsets`. Both hold one value, or one for each."""

    number: int  # of the program's value that the cells hold
    value: View | Features
    buffer: Buffer
    gains: Array
    offsets: Array


def input_of(program: Program) -> Input:
    """Bytes and sound samples go in as they are. Other values take 16 bits each, after any
    standardisation that the program starts with."""
    signature, size = program.signature, prod(program.signature.shape)
    buffer = Buffer(size, BYTE if signature.pixels or program.byte_range else SHORT, "input")
    if buffer.kind == BYTE or signature.rate:
        places = program.entering(np.arange(size)[None])[0]
        low, high = program.byte_range or (0, 255)
        gain = 255 / (high - low)
        line = np.array([[gain], [0 - low * gain]], np.float32)
        return Input(0, View(buffer, places, 1 / gain, 0 - low * gain), buffer, *line)

    places, lines = entry_lines(program)
    value: View | Features
    x = value = View(buffer, places, View.new((1,), SHORT, program.ranges[program.entry]).scale)
    if program.extents:
        centres, reaches = np.array(program.extents).T
        if _is_padded(program, program.entry):  # padding stands for 0, in every channel
            centres, reaches = 0 * centres, np.abs(centres) + reaches
        shares = np.exp2(np.ceil(np.log2(_SLACK * reaches / reaches.max()))).clip(max=1)
        x = replace(x, scale=View.new((1,), SHORT, Range(0, reaches.max())).scale)
        value = Features(x, shares, centres)
        lines[1] -= along_channels(centres, places.ndim)
        lines /= along_channels(shares, places.ndim)
    lines = (lines.reshape(2, -1) / x.scale).astype(np.float32)
    if not np.ptp(lines, axis=1).any():
        return Input(program.entry, value, buffer, *lines[:, :1])
    by_input = np.zeros((2, size), np.float32)
    by_input[:, places.ravel()] = lines
    return Input(program.entry, value, buffer, *by_input)


def _is_padded(program: Program, value: int) -> bool:
    """Whether an op pads this value, or some of its channels."""
    return any(
        _is_padded(program, index + 1)
        if isinstance(op, ops.Take)
        else isinstance(op, ops.Conv | ops.Pool) and bool(np.any(op.padding))
        for index, (op, inputs) in enumerate(program.nodes)
        if value in inputs
    )

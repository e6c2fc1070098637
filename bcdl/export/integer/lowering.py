"""From a program to integer steps, fusing each op into the one before it where that is exact."""

from collections import Counter
from dataclasses import dataclass, replace
from math import inf, prod

import numpy as np

from bcdl.errors import BcdlError, require
from bcdl.export.footprint import require_graph
from bcdl.export.integer.cells import BYTE, NOWHERE, SHORT, WORD, Buffer, TooFine, Unsupported, View
from bcdl.export.integer.layer import NO_POOL, Draft
from bcdl.export.integer.plan import Plan
from bcdl.export.integer.spectrum import Spectrum
from bcdl.export.integer.steps import Lookup, Norm, Step, Sum
from bcdl.graph import ops
from bcdl.graph.program import Program
from bcdl.graph.weights import Array, along_channels

_MOVES = ops.Take | ops.Spread | ops.Reshape | ops.Permute | ops.Crop
_CHANCES = (ops.Softmax(log=False), ops.Softmax(log=True), ops.Activation("sigmoid"))
_UNLIKE = 32  # outputs that differ more in size lose too many bits on one scale


@dataclass(frozen=True, eq=False)
class _SumDraft:
    sign: int
    a: View
    b: View
    low: float = -inf
    high: float = inf

    def step(self, y: View) -> Sum:
        return Sum.of(self.sign, self.a, self.b, y, y.cell(self.low), y.cell(self.high))


Value = View | Draft | _SumDraft


def lower(program: Program) -> Plan:
    """Refuses, by name, an op that has no integer form."""
    require_graph(program)
    require_one_port(program)
    require(
        program.ranges,
        "This file holds no activation ranges, which integer C needs. Give it examples to measure "
        "them on, as in bcdl.load(FILE).to_integer(examples).",
    )
    return _Lowering(program).plan()


def require_one_port(program: Program) -> None:
    require(
        len(program.input_shapes) == len(program.output_shapes) == 1,
        "Integer C takes one input and gives one output, and this model has more. "
        "Use the float C export.",
    )


class _Lowering:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.steps: list[Step] = []
        self.values: dict[int, Value] = {}
        self.readers = Counter(value for node in program.nodes for value in node.inputs)
        # Maps fill the RAM, so they get bytes. The few values of a table's net get 16 bits.
        has_maps = any(len(shape) == 3 for shape in program.shapes[1:])
        self.kind = BYTE if has_maps or program.signature.pixels else SHORT

    def plan(self) -> Plan:
        program = self.program
        first, gains, offsets = self._input()
        source = self._view(first).buffer
        last, left_off = result(program)
        for value in range(first + 1, last + 1):
            op, inputs = program.nodes[value - 1]
            try:
                self.values[value] = self._lowered(op, inputs, value)
                if value < last and self.readers[value] != 1:
                    self._view(value)
                elif value == last:
                    self.values[value] = self._open(value)
            except Unsupported as reason:
                raise BcdlError(
                    f"{type(op).__name__} (op {value} of this model) has no integer form"
                    f"{f' {reason}'.rstrip()}. Use the float C export, or change the net."
                ) from None
        output, scales = self._output(self._open(max(first, last)))
        return Plan(program, self.steps, source, gains, offsets, output, scales, left_off)

    def _output(self, draft: Draft) -> tuple[Buffer, Array]:
        """With one scale, or one for each output where a price, say, would drown a rate. What
        may be logits keeps one, as callers compare those unscaled."""
        size, by_row = prod(self.program.output_shape), draft.output_scales()
        task, scales = self.program.task, by_row.max(keepdims=True)
        output = View(Buffer(size, WORD, "outputs"), np.arange(size), float(scales[0]))
        if task and task.kind == "regression" and output.scale > _UNLIKE * by_row.min():
            draft = draft.scaled(ops.Affine(scales / by_row, 0 * by_row))
            scales = by_row.repeat(size // len(by_row))
        self.steps.append(draft.step(output))
        return output.buffer, scales

    def _input(self) -> tuple[int, Array, Array]:
        """The value that the caller's cells stand for, and how raw values become those cells. A
        table's features differ in their units, so its cells are those after standardisation."""
        program, signature = self.program, self.program.signature
        size = prod(signature.shape)
        places = np.arange(size).reshape(signature.shape)
        places = np.moveaxis(places, -1, 0) if signature.layout == "channels_last" else places
        places = places.reshape(program.shapes[0])
        if signature.pixels or signature.rate:
            kind = BYTE if signature.pixels else SHORT
            self.values[0] = View(Buffer(size, kind, "input"), places, 1.0)
            return 0, np.ones(1, np.float32), np.zeros(1, np.float32)
        first, lines = 0, np.stack([np.ones(places.shape), np.zeros(places.shape)])
        for op, _ in program.nodes:
            if self.readers[first] > 1 or not isinstance(op, ops.Take | ops.Reshape | ops.Affine):
                break
            if isinstance(op, ops.Affine):
                lines = lines * along_channels(op.scale, places.ndim)
                lines[1] += along_channels(op.shift, places.ndim)
            else:
                lines, places = op.apply(lines), op.apply(places[None])[0]
            first += 1
        scale = View.new((1,), SHORT, program.ranges[first]).scale
        self.values[first] = View(Buffer(size, SHORT, "input"), places, scale)
        lines = (lines.reshape(2, -1) / scale).astype(np.float32)
        if not np.ptp(lines, axis=1).any():
            return first, lines[0, :1], lines[1, :1]
        by_input = np.zeros((2, size), np.float32)
        by_input[:, places.ravel()] = lines
        return first, by_input[0], by_input[1]

    def _lowered(self, op: ops.Op, inputs: tuple[int, ...], value: int) -> Value:
        source = inputs[0]
        held = self.values[source]
        match op:
            case ops.Conv():
                return Draft(self._view(source), op)
            case ops.Dense():
                weights = replace(op.weights, values=op.weights.values[:, :, None, None])
                return Draft(self._view(source), ops.Conv(weights))
            case ops.Pool(kind="max"):
                if not (isinstance(held, Draft) and held.pool == NO_POOL):
                    held = Draft.copy(self._view(source))
                return replace(held, pool=op)
            case ops.Pool():
                return _average(op, self._view(source), self.program.shapes[source])
            case ops.Activation(kind="relu" | "clip"):
                draft = Draft.copy(held) if isinstance(held, View) else held
                bounds = op.apply(np.array([draft.low, draft.high]))
                return replace(draft, low=float(bounds[0]), high=float(bounds[1]))
            case ops.Affine():
                return self._scaled(op, source)
            case ops.Add() | ops.Subtract():
                a, b = map(self._whole, inputs)
                return _SumDraft(1 if isinstance(op, ops.Add) else -1, a, b)
            case ops.LogMel():
                step, levels = Spectrum.of(op, self._view(source))
                self.steps.append(step)
                return levels
            case _ if isinstance(op, _MOVES):
                x = self._view(source)
                return replace(x, places=op.apply(x.places[None] - NOWHERE)[0] + NOWHERE)
        y = self._new(value)
        match op:
            case ops.Activation():
                self.steps.append(Lookup.of(op, self._whole(source), y))
            case ops.GroupNorm():
                count = op.width * y.places[0].size
                self.steps.append(Norm.of(count, op.eps, self._whole(source), y))
            case ops.LayerNorm() if y.places[0].size == 1:
                self.steps.append(Norm.of(y.places.size, op.eps, self._whole(source), y))
            case ops.Concat():
                at = 0
                for part in inputs:
                    held = self.values[part]
                    draft = held if isinstance(held, Draft) else Draft.copy(self._view(part))
                    self.steps.append(draft.step(y, at))
                    at += prod(self.program.shapes[part])
            case _:
                raise Unsupported
        return y

    def _scaled(self, op: ops.Affine, source: int) -> Value:
        x = self.values[source]
        if isinstance(x, View) and len(op.scale) == 1 and op.scale[0] > 0:
            scale = x.scale * float(op.scale[0])
            zero = x.zero - float(op.shift[0]) / scale
            low, high = x.buffer.limits
            exact = abs(2 * zero - round(2 * zero)) < 0.01 and low <= zero <= high
            if exact and (x.places != NOWHERE).all():
                return replace(x, scale=scale, zero=zero)
        if isinstance(x, Draft) and not x.is_clamped and (x.pool == NO_POOL or op.scale.min() > 0):
            return x.scaled(op)
        return Draft.copy(self._view(source)).scaled(op)

    def _new(self, value: int) -> View:
        y = View.new(self.program.shapes[value], self.kind, self.program.ranges[value])
        y.buffer.value = value
        return y

    def _view(self, value: int) -> View:
        """Computes the value, if that is still to do."""
        held = self.values[value]
        if isinstance(held, View):
            return held
        y = self._new(value)
        while True:
            try:
                self.steps.append(held.step(y))
            except TooFine:  # a value that was all but constant on the examples
                y = replace(y, scale=2 * y.scale)
            else:
                self.values[value] = y
                return y

    def _whole(self, value: int) -> View:
        if not (x := self._view(value)).is_whole:
            self.values[value] = Draft.copy(x)
        return self._view(value)

    def _open(self, value: int) -> Draft:
        """A layer that ends in this value, and does not clamp it."""
        held = self.values[value]
        if isinstance(held, Draft) and not held.is_clamped:
            return held
        return Draft.copy(self._view(value))


def result(program: Program) -> tuple[int, bool]:
    """The value that the outputs hold, and whether a softmax or sigmoid follows it."""
    value, left_off = len(program.nodes), False
    while value:
        op, inputs = program.nodes[value - 1]
        if isinstance(op, ops.Softmax | ops.Activation) and op in _CHANCES and not left_off:
            if program.task and program.task.kind == "regression":
                break
            left_off = True
        elif not isinstance(op, ops.Reshape):
            break
        value = inputs[0]
    return value, left_off


def _average(op: ops.Pool, x: View, shape: ops.Shape) -> Draft:
    for axis, kernel in enumerate(op.kernel):
        if any(window.divisor != kernel for window in op.windows(axis, shape[1 + axis])):
            raise Unsupported("where its windows differ in size")
    draft, (down, across) = Draft.copy(x, op.kernel), op.padding
    conv = replace(draft.conv, stride=op.stride, padding=((down, down), (across, across)))
    return replace(draft, conv=conv)

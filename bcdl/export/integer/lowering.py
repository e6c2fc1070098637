"""From a program to integer steps, fusing each op into the one before it where that is exact."""

from dataclasses import replace
from math import inf, prod

import numpy as np

from bcdl.errors import BcdlError, require
from bcdl.export.integer.cells import BYTE, NOWHERE, SHORT, WORD, TooFine, Unsupported, View
from bcdl.export.integer.inputs import Features, input_of
from bcdl.export.integer.layer import NO_POOL, OUTPUT_TOP, Draft, mean
from bcdl.export.integer.outputs import End, readers, without_chances
from bcdl.export.integer.pairs import PairDraft
from bcdl.export.integer.plan import Plan, Result
from bcdl.export.integer.spectrum import Spectrum
from bcdl.export.integer.steps import Lookup, Norm, Resample, Step
from bcdl.export.memory import Buffer
from bcdl.graph import ops
from bcdl.graph.program import Program, Range
from bcdl.graph.weights import Array, along_channels

_MOVES = ops.Take | ops.Spread | ops.Reshape | ops.Permute | ops.Crop
# Outputs that differ more in size lose too many bits on one scale: the parts of a concatenation,
# the rows of a layer, and those of a model with no task, which may be logits.
_UNLIKE_PARTS, _UNLIKE_ROWS, _UNLIKE_LOGITS = 8, 32, 256

Value = View | Features | Draft | PairDraft


def lower(program: Program, wide: bool = False) -> Plan:
    """Refuses, by name, an op that has no integer form. `wide` gives even maps 16 bits."""
    require_one_input(program)
    require(
        program.ranges,
        "This file holds no activation ranges, which integer C needs. Give it examples to measure "
        "them on, as in bcdl.load(FILE).to_integer(examples).",
    )
    return _Lowering(program, wide).plan()


def require_one_input(program: Program) -> None:
    require(
        len(program.input_shapes) == 1,
        "Integer C takes one input, and this model has more. Use the float C export.",
    )


class _Lowering:
    def __init__(self, program: Program, wide: bool) -> None:
        self.steps: list[Step] = []
        self.values: dict[int, Value] = {}
        # Maps fill the RAM, so they get bytes. The few values of a table's net get 16 bits.
        has_maps = any(len(shape) == 3 for shape in program.shapes[1:])
        self.kind = BYTE if (has_maps or program.signature.pixels) and not wide else SHORT
        self.ranges = list(program.ranges)  # of the cells, once `units` are taken out
        self.program, self.ends = program, ends = without_chances(program)
        self.readers = readers(program, ends)
        # Callers compare logits unscaled, so those keep one scale.
        self.logits = {end.value for end in ends if end.left_off}
        if program.task and program.task.kind != "regression":
            self.logits.add(ends[0].value)
        # These are only moved from here on.
        self.tail = {x for x, _ in ends if self.readers[x] == 1} - self.logits
        for value in range(len(program.nodes), 0, -1):
            op, inputs = program.nodes[value - 1]
            if value in self.tail and isinstance(op, _MOVES | ops.Concat):
                self.tail |= {x for x in inputs if self.readers[x] == 1}
        self.units: dict[int, Array] = {}  # what the cells of such a value were divided by

    def plan(self) -> Plan:
        program = self.program
        first, self.values[first], source, gains, offsets = input_of(program)
        value, ends = first, []
        try:
            for value in sorted(x for x in +self.readers if x > first):
                self.values[value] = self._lowered(*program.nodes[value - 1], value)
                if self.readers[value] > 1 and not isinstance(self.values[value], Features):
                    self._view(value)
            for value, _ in self.ends:
                ends.append(self._open(value))
        except Unsupported as reason:
            raise BcdlError(
                f"{type(program.nodes[value - 1].op).__name__} (op {value} of this model) has no "
                f"integer form{f' {reason}'.rstrip()}. Use the float C export, or change the net."
            ) from None
        output = Buffer(sum(map(prod, program.output_shapes)), WORD, "outputs")
        results: list[Result] = []
        for draft, end in zip(ends, self.ends, strict=True):
            results.append(self._result(draft, end, output, sum(y.size for y in results)))
        return Plan(program, self.steps, self.kind, source, gains, offsets, output, results)

    def _result(self, draft: Draft, end: End, output: Buffer, at: int) -> Result:
        """With one scale, or one for each output where a price, say, would drown a rate."""
        if end.value not in self.logits and self._are_unlike(draft):
            draft = self._evened(draft, end.value, draft.bounds().max())
        scale = np.float32(draft.bounds().max() / OUTPUT_TOP or 1)
        size = prod(self.program.shapes[end.value])
        self.steps.append(draft.step(View(output, np.arange(size), float(scale)), at))
        scales = (scale * np.ravel(self.units.get(end.value, 1))).astype(np.float32)
        return Result(at, size, scales, end.left_off)

    def _are_unlike(self, draft: Draft) -> bool:
        """Whether its rows need a scale each, and can have one: it clips at 0 only."""
        bounds, varies = draft.bounds(), draft.conv.weights.values.any((1, 2, 3))
        most = _UNLIKE_ROWS if self.program.task else _UNLIKE_LOGITS
        unlike = bounds.max() > most * bounds[varies & (bounds > 0)].min(initial=inf)
        return unlike and {draft.low, draft.high} <= {-inf, 0, inf}

    def _evened(self, draft: Draft, value: int, size: float) -> Draft:
        """Enlarges the rows that cannot come near `size`. The outputs' scales undo that."""
        units, shape = (draft.bounds() / size).clip(max=1), self.program.shapes[value]
        units[units == 0] = 1
        earlier = self.units.get(value, np.ones(shape))
        self.units[value] = along_channels(units, len(shape)) * earlier
        self.ranges[value] = Range(-size * (draft.low < 0), size * (draft.high > 0))
        return draft.scaled(ops.Affine(1 / units, 0 * units))

    def _joined(self, parts: tuple[int, ...], value: int) -> View:
        """Parts that only go on to the outputs are each brought to the same size, if they are
        unlike, as boxes in pixels and scores are. The outputs' scales undo that."""
        drafts, shapes = list(map(self._draft, parts)), self.program.shapes
        ranges = np.array([self.ranges[part] for part in parts])
        sizes = np.abs(ranges).max(1)
        sizes[sizes == 0] = sizes.max()
        if value not in self.tail or sizes.max() <= _UNLIKE_PARTS * sizes.min():
            sizes[:] = 1
        ranges /= sizes[:, None]
        self.ranges[value] = Range(ranges.min(), ranges.max())
        y, at, units = self._new(value), 0, []
        for part, draft, size in zip(parts, drafts, sizes, strict=True):
            self.steps.append(draft.step(replace(y, scale=y.scale * size), at))
            at += prod(shapes[part])
            units.append(size * self.units.get(part, np.ones(shapes[part])))
        if (np.concatenate(units) != 1).any():
            self.units[value] = np.concatenate(units)
        return y

    def _lowered(self, op: ops.Op, inputs: tuple[int, ...], value: int) -> Value:
        source = inputs[0]
        held = self.values[source]
        match op:
            case ops.Conv():
                return self._read(source, op)
            case ops.Dense():
                weights = replace(op.weights, values=op.weights.values[:, :, None, None])
                return self._read(source, ops.Conv(weights))
            case ops.Take() if isinstance(held, Features):
                return held.taken(op)
            case ops.Concat():
                return self._joined(inputs, value)
            case ops.Pool(kind="max"):
                if not (isinstance(held, Draft) and held.pool == NO_POOL):
                    held = self._copy(source)
                return replace(held, pool=op)
            case ops.Pool():
                return self._read(source, _average(op, self.program.shapes[source]))
            case ops.Activation(kind="relu" | "clip"):
                draft = held if isinstance(held, PairDraft) else self._draft(source)
                bounds = op.apply(np.array([draft.low, draft.high]))
                return replace(draft, low=float(bounds[0]), high=float(bounds[1]))
            case ops.Affine():
                return self._scaled(op, source)
            case ops.Add() | ops.Subtract() | ops.Multiply():
                return self._paired(op, inputs)
            case ops.Spread() if self._is_open(source) and self._is_added(value):
                if (draft := self._draft(source)).conv.groups == 1:
                    return draft.spread(op)
                return self._moved(op, source, value)
            case ops.Resize() | ops.Pad():
                resample, y = Resample.of(op, self._whole(source))
                self.steps.append(resample)
                y.buffer.value = value
                return y
            case ops.LogMel():
                step, levels = Spectrum.of(op, self._view(source))
                self.steps.append(step)
                return levels
            case _ if isinstance(op, _MOVES):
                return self._moved(op, source, value)
        y = self._new(value)
        match op:
            case ops.Activation():
                self.steps.append(Lookup.of(op, self._whole(source), y))
            case ops.GroupNorm():
                count = op.width * y.places[0].size
                self.steps.append(Norm.of(count, op.eps, self._whole(source), y))
            case ops.LayerNorm() if y.places[0].size == 1:
                self.steps.append(Norm.of(y.places.size, op.eps, self._whole(source), y))
            case _:
                raise Unsupported
        return y

    def _moved(self, op: ops.Op, source: int, value: int) -> View:
        x = self._view(source)
        if source in self.units:
            self.units[value] = op.apply(self.units[source][None])[0]
            self.ranges[value] = self.ranges[source]
        return replace(x, places=op.apply(x.places[None] - NOWHERE)[0] + NOWHERE)

    def _is_open(self, value: int) -> bool:
        """Whether it is a layer's sums, to which something can still be added."""
        held = self.values[value]
        return isinstance(held, Draft) and held.pool == NO_POOL and not held.is_clamped

    def _is_added(self, value: int) -> bool:
        readers = [op for op, inputs in self.program.nodes if value in inputs]
        return self.readers[value] == 1 and any(isinstance(op, ops.Add) for op in readers)

    def _paired(self, op: ops.Op, inputs: tuple[int, ...]) -> PairDraft:
        alike = len({self.program.shapes[x] for x in inputs}) == 1
        fuses = alike and not isinstance(op, ops.Multiply)
        # The longest rows need most room to work in, so a shortcut runs first and frees its input.
        rows = {x: self._draft(x).conv.weights.values[0].size for x in inputs if self._is_open(x)}
        last = max(rows, key=lambda x: (rows[x], x), default=None) if fuses else None
        if any(x != last and self._whole(x).buffer.kind != self.kind for x in inputs):
            last = None
        a, b = (self._draft(x) if x == last else self._whole(x) for x in inputs)
        return PairDraft(op, a, b)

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
        return self._copy(source).scaled(op)

    def _new(self, value: int) -> View:
        y = View.new(self.program.shapes[value], self.kind, self.ranges[value])
        y.buffer.value = value
        return y

    def _read(self, value: int, conv: ops.Conv) -> Draft:
        held = self.values[value]
        return held.read_by(conv) if isinstance(held, Features) else Draft(self._view(value), conv)

    def _copy(self, value: int) -> Draft:
        return self._read(value, mean(self.program.shapes[value][0]))

    def _draft(self, value: int) -> Draft:
        """A layer that ends in this value."""
        held = self.values[value]
        return held if isinstance(held, Draft) else self._copy(value)

    def _view(self, value: int) -> View:
        """Computes the value, if that is still to do."""
        held = self.values[value]
        if isinstance(held, View):
            return held
        held = self._copy(value) if isinstance(held, Features) else held
        if value in self.tail and isinstance(held, Draft) and self._are_unlike(held):
            held = self._evened(held, value, np.abs(self.ranges[value]).max() or 1)
        y = self._new(value)
        while True:
            try:
                self.steps.append(held.step(y))
            except TooFine:  # a value that was all but constant on the examples
                y = replace(y, scale=2 * y.scale)
            else:
                if not isinstance(self.values[value], Features):  # others read those directly
                    self.values[value] = y
                return y

    def _whole(self, value: int) -> View:
        if not (x := self._view(value)).is_whole:
            self.values[value] = self._copy(value)
            return self._view(value)
        return x

    def _open(self, value: int) -> Draft:
        """A layer that ends in this value, and does not clamp it."""
        draft = self._draft(value)
        return self._copy(value) if draft.is_clamped else draft


def _average(op: ops.Pool, shape: ops.Shape) -> ops.Conv:
    for axis, kernel in enumerate(op.kernel):
        if (op.windows(axis, shape[1 + axis])[:, 2] != kernel).any():
            raise Unsupported("where its windows differ in size")
    down, across = op.padding
    padding = (down, down), (across, across)
    return replace(mean(shape[0], op.kernel), stride=op.stride, padding=padding)

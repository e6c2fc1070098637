"""The order in which the C code runs its ops, and where it keeps their results.

Most ops make one channel at a time. A run of them shares a loop over the channels, so that a
convolution followed by pooling holds one unpooled channel and never all of them.
"""

import re
from collections import Counter
from math import prod
from typing import NamedTuple

import numpy as np

from bcdl.export.c.tables import Tables, tables
from bcdl.export.footprint import ports
from bcdl.export.memory import Buffer, pack
from bcdl.graph import ops
from bcdl.graph.ops import Shape
from bcdl.graph.program import Program

_FLOAT = np.dtype(np.float32)
ELEMENT_WISE = ops.Activation | ops.Affine | ops.Arithmetic
READS_ONE_CHANNEL = ELEMENT_WISE | ops.Pooling | ops.Resampling | ops.Join
MAKES_ONE_CHANNEL = READS_ONE_CHANNEL | ops.Layer | ops.Permute


class Value(NamedTuple):
    """`number` is that of its step, or 0, -1, ... for inputs. A reshape changes only `shape`."""

    number: int
    shape: Shape

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def plane(self) -> int:
        """The floats in one channel."""
        return prod(self.shape[1:])


class Step(NamedTuple):
    op: ops.Op
    inputs: list[Value]
    output: Value
    tables: Tables

    @property
    def kernel(self) -> str:
        """Its macro in the templates: "adaptive_pool" for an `AdaptivePool`."""
        return re.sub(r"\B([A-Z])", r"_\1", type(self.op).__name__).lower()

    @property
    def by_channel(self) -> bool:
        return isinstance(self.op, MAKES_ONE_CHANNEL)


Stage = list[Step]


class Schedule:
    def __init__(self, program: Program) -> None:
        self.steps, results = _steps(program)
        self.stages = _stages(self.steps, results)
        inputs, outputs = ports(program)
        numbers = [*range(0, -len(inputs), -1), *results]
        arrays = [Buffer(prod(shape), _FLOAT, name) for name, shape in (inputs | outputs).items()]
        callers = dict(zip(numbers, arrays, strict=True))
        self._buffers = buffers = _buffers(self.stages, callers)
        uses = [
            [buffers[x.number] for step in stage for x in (*step.inputs, step.output)]
            for stage in self.stages
        ]
        self.unread = [x for x in inputs if not any(b.name == x for used in uses for b in used)]
        self._offsets = pack(uses)
        self.nbytes = max((at + b.nbytes for b, at in self._offsets.items()), default=0)

    def arguments(self, step: Step) -> list[str]:
        """What the step's function is called with, where `c` is the channel being made."""
        inputs = [self._pointer(x, isinstance(step.op, READS_ONE_CHANNEL)) for x in step.inputs]
        return [*inputs, self._pointer(step.output, step.by_channel)]

    def _pointer(self, value: Value, to_channel: bool) -> str:
        buffer = self._buffers[value.number]
        start = buffer.name or f"arena + {self._offsets[buffer] // _FLOAT.itemsize}"
        has_channels = buffer.size > value.plane
        return f"{start} + c * {value.plane}" if to_channel and has_channels else start


def _steps(program: Program) -> tuple[list[Step], list[int]]:
    """With the numbers of the steps that write the outputs."""
    steps: list[Step] = []

    def add(op: ops.Op, inputs: list[Value], shape: Shape) -> Value:
        if isinstance(op, ops.Reshape | ops.Port):
            return Value(inputs[0].number, shape)
        steps.append(Step(op, inputs, Value(len(steps) + 1, shape), tables(op, inputs[0].shape)))
        return steps[-1].output

    inputs = [Value(-number, shape) for number, shape in enumerate(program.input_shapes)]
    x = inputs[0] = Value(0, program.shapes[0])
    if program.signature.layout == "channels_last":
        inputs[0] = add(ops.Permute((x.plane, x.shape[0]), (1, 0), x.shape), [x], x.shape)
    results: list[int] = []
    for x in program.run(inputs, lambda i, xs: add(program.nodes[i].op, xs, program.shapes[i + 1])):
        needs_copy = x.number <= 0 or x.number in results
        results.append((add(ops.Concat(), [x], x.shape) if needs_copy else x).number)
    return steps, results


def _stages(steps: list[Step], results: list[int]) -> list[Stage]:
    readers = Counter(number for step in steps for number in {x.number for x in step.inputs})
    readers.update(results)
    stages = [[steps[0]]]
    for step in steps[1:]:
        before = stages[-1][-1]
        if (
            before.by_channel
            and isinstance(step.op, READS_ONE_CHANNEL)
            and {x for x in step.inputs if x.number == before.output.number} == {before.output}
            and before.output.shape[0] == step.output.shape[0]
            and readers[before.output.number] == 1
        ):
            stages[-1].append(step)
        else:
            stages.append([step])
    return stages


def _buffers(stages: list[Stage], callers: dict[int, Buffer]) -> dict[int, Buffer]:
    """By value number. `callers` holds those that are the caller's own arrays."""
    last_read = {
        x.number: now for now, stage in enumerate(stages) for step in stage for x in step.inputs
    }
    buffers = dict(callers)
    for now, stage in enumerate(stages):
        plane = None
        for op, _, output, _ in stage[:-1]:
            if plane is None or plane.size != output.plane or not isinstance(op, ELEMENT_WISE):
                plane = Buffer(output.plane, _FLOAT)
            buffers[output.number] = plane
        output = stage[-1].output
        if output.number not in callers:
            spent = (b for b in _spent(stage, buffers, last_read, now) if b.size == output.size)
            buffers[output.number] = next(spent, Buffer(output.size, _FLOAT))
    return buffers


def _spent(
    stage: Stage, buffers: dict[int, Buffer], last_read: dict[int, int], now: int
) -> list[Buffer]:
    """Those that the stage can overwrite: read element by element here, and never again."""
    spent: dict[Buffer, bool] = {}
    for op, inputs, output, _ in stage:
        for x in inputs:
            in_step = isinstance(op, ELEMENT_WISE) and x.shape == output.shape
            buffer = buffers[x.number]
            spent[buffer] = spent.get(buffer, True) and in_step and last_read[x.number] == now
    return [buffer for buffer in spent if spent[buffer] and not buffer.name]

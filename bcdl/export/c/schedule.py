"""The order in which the C code runs its ops, and where it keeps their results.

Most ops make one channel at a time. A run of them shares a loop over the channels, so that a
convolution followed by pooling holds one unpooled channel and never all of them.
"""

from collections import Counter
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from bcdl.export.footprint import port_names
from bcdl.graph import ops
from bcdl.graph.ops import Shape
from bcdl.graph.program import Program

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


Stage = list[Step]


@dataclass(eq=False)
class Buffer:
    """`size` floats of the array `base`, in use from stage `first` to stage `last`."""

    size: int
    first: int
    last: int
    base: str = "arena"
    offset: int = 0
    one_channel: bool = False

    @property
    def end(self) -> int:
        return self.offset + self.size


class Schedule(NamedTuple):
    stages: list[Stage]
    buffers: dict[int, Buffer]  # by value number
    arena: int  # floats


def schedule(program: Program) -> Schedule:
    steps, results = _steps(program)
    inputs, outputs = port_names(program)
    callers = dict(zip(results, outputs, strict=True)) | {-n: x for n, x in enumerate(inputs)}
    stages = _stages(steps, results)
    buffers = _buffers(stages, callers)
    shared = dict.fromkeys(buffer for buffer in buffers.values() if buffer.base == "arena")
    return Schedule(stages, buffers, _pack(list(shared)))


def _steps(program: Program) -> tuple[list[Step], list[int]]:
    """With the numbers of the steps that write the outputs."""
    steps: list[Step] = []

    def add(op: ops.Op, inputs: list[Value], shape: Shape) -> Value:
        if isinstance(op, ops.Reshape | ops.Port):
            return Value(inputs[0].number, shape)
        steps.append(Step(op, inputs, Value(len(steps) + 1, shape)))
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
            isinstance(before.op, MAKES_ONE_CHANNEL)
            and isinstance(step.op, READS_ONE_CHANNEL)
            and {x for x in step.inputs if x.number == before.output.number} == {before.output}
            and before.output.shape[0] == step.output.shape[0]
            and readers[before.output.number] == 1
        ):
            stages[-1].append(step)
        else:
            stages.append([step])
    return stages


def _buffers(stages: list[Stage], callers: dict[int, str]) -> dict[int, Buffer]:
    """`callers` names the values that are the caller's own arrays."""
    last_read = {
        x.number: now for now, stage in enumerate(stages) for step in stage for x in step.inputs
    }
    buffers = {number: Buffer(0, 0, len(stages), name) for number, name in callers.items()}
    for now, stage in enumerate(stages):
        plane = None
        for op, _, output in stage[:-1]:
            if plane is None or plane.size != output.plane or not isinstance(op, ELEMENT_WISE):
                plane = Buffer(output.plane, now, now, one_channel=True)
            buffers[output.number] = plane
        output = stage[-1].output
        if output.number not in callers:
            buffer = _spent_input(stage, buffers, now) or Buffer(output.size, now, now)
            buffer.last = last_read.get(output.number, now)
            buffers[output.number] = buffer
    return buffers


def _spent_input(stage: Stage, buffers: dict[int, Buffer], now: int) -> Buffer | None:
    """A buffer that the stage can overwrite: read element by element here, and never again."""
    reads = [
        (buffers[x.number], isinstance(op, ELEMENT_WISE) and x.shape == output.shape)
        for op, inputs, output in stage
        for x in inputs
    ]
    for buffer, _ in reads:
        fits = buffer.size == stage[-1].output.size and not buffer.one_channel
        in_step = all(element_wise for other, element_wise in reads if other is buffer)
        if fits and in_step and buffer.last == now:
            return buffer
    return None


def _pack(buffers: list[Buffer]) -> int:
    """Gives each buffer, largest first, the lowest free offset. Returns the floats needed."""
    placed: list[Buffer] = []
    for buffer in sorted(buffers, key=lambda buffer: -buffer.size):
        for other in sorted(placed, key=lambda other: other.offset):
            together = other.first <= buffer.last and buffer.first <= other.last
            if together and other.offset < buffer.end and buffer.offset < other.end:
                buffer.offset = other.end
        placed.append(buffer)
    return max((buffer.end for buffer in placed), default=0)

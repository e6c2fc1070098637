"""The order in which the C code runs its ops, and where it keeps their results.

Most ops make one channel at a time. A run of them shares a loop over the channels, so that a
convolution followed by pooling holds one unpooled channel and never all of them.
"""

from collections import Counter
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from bcdl.graph import ops
from bcdl.graph.ops import Shape
from bcdl.graph.program import Program


class ChannelsFirst:
    """Reorders an input that is stored with its channels last."""


ELEMENT_WISE = ops.Activation | ops.Affine | ops.Add
READS_ONE_CHANNEL = ELEMENT_WISE | ops.Pool | ops.AdaptivePool
MAKES_ONE_CHANNEL = READS_ONE_CHANNEL | ops.Layer | ChannelsFirst


class Value(NamedTuple):
    """`number` is 0 for the input, or else that of its step. A reshape changes only `shape`."""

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
    op: ops.Op | ChannelsFirst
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
    stages = _stages(_steps(program))
    buffers = _buffers(stages)
    shared = dict.fromkeys(buffer for buffer in buffers.values() if buffer.base == "arena")
    return Schedule(stages, buffers, _pack(list(shared)))


def _steps(program: Program) -> list[Step]:
    steps: list[Step] = []

    def add(op: ops.Op | ChannelsFirst, inputs: list[Value], shape: Shape) -> Value:
        if isinstance(op, ops.Reshape):
            return Value(inputs[0].number, shape)
        steps.append(Step(op, inputs, Value(len(steps) + 1, shape)))
        return steps[-1].output

    x = Value(0, program.shapes[0])
    if program.signature.layout == "channels_last":
        x = add(ChannelsFirst(), [x], x.shape)
    x = program.run(x, lambda i, xs: add(program.nodes[i].op, xs, program.shapes[i + 1]))
    if not steps or x.number != len(steps):  # the last step must be the one to write the logits
        add(ops.Concat(), [x], x.shape)
    return steps


def _stages(steps: list[Step]) -> list[Stage]:
    readers = Counter(number for step in steps for number in {x.number for x in step.inputs})
    stages = [[steps[0]]]
    for step in steps[1:]:
        before = stages[-1][-1]
        if (
            isinstance(before.op, MAKES_ONE_CHANNEL)
            and isinstance(step.op, READS_ONE_CHANNEL)
            and before.output in step.inputs
            and readers[before.output.number] == 1
        ):
            stages[-1].append(step)
        else:
            stages.append([step])
    return stages


def _buffers(stages: list[Stage]) -> dict[int, Buffer]:
    last_read = {
        x.number: now for now, stage in enumerate(stages) for step in stage for x in step.inputs
    }
    buffers = {0: Buffer(0, 0, len(stages), "input")}
    for now, stage in enumerate(stages):
        plane = None
        for op, _, output in stage[:-1]:
            if plane is None or not isinstance(op, ELEMENT_WISE):
                plane = Buffer(output.plane, now, now, one_channel=True)
            buffers[output.number] = plane
        output = stage[-1].output
        if stage is stages[-1]:
            buffer = Buffer(output.size, now, now, "logits")
        else:
            buffer = _spent_input(stage, buffers, now) or Buffer(output.size, now, now)
        buffer.last = last_read.get(output.number, now)
        buffers[output.number] = buffer
    return buffers


def _spent_input(stage: Stage, buffers: dict[int, Buffer], now: int) -> Buffer | None:
    """A buffer that the stage can overwrite: read element by element here, and never again."""
    reads = [(buffers[x.number], step.op) for step in stage for x in step.inputs]
    for buffer, _ in reads:
        fits = buffer.size == stage[-1].output.size and not buffer.one_channel
        in_step = all(isinstance(op, ELEMENT_WISE) for other, op in reads if other is buffer)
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

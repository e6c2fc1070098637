"""A program as C99 that allocates nothing and needs only libm."""

import re
from pathlib import Path

from bcdl.export.c.guide import guide
from bcdl.export.c.rendering import check_names, templates
from bcdl.export.c.schedule import (
    MAKES_ONE_CHANNEL,
    READS_ONE_CHANNEL,
    Buffer,
    Step,
    Value,
    schedule,
)
from bcdl.export.c.tables import nbytes, tables
from bcdl.export.c.trial import tried
from bcdl.export.footprint import Footprint, port_names, require_graph, write_files
from bcdl.graph.program import Program

_POINTER_BYTES = 4  # on a 32-bit microcontroller


def write(
    program: Program,
    folder: Path,
    prefix: str = "model",
    name: str = "model",
    allow_worse: bool = False,
) -> Footprint:
    """Writes `name`.c and `name`.h. Every public name in them starts with `prefix`."""
    require_graph(program)
    check_names(prefix, name, folder)
    stages, buffers, arena = schedule(program)
    arrays = {step.output.number: tables(step) for stage in stages for step in stage}
    environment = templates()
    environment.filters.update(kind=_kind, arguments=lambda s: _arguments(s, buffers))
    environment.tests["by_channel"] = lambda step: isinstance(step.op, MAKES_ONE_CHANNEL)
    inputs, outputs = port_names(program)
    read = {buffers[x.number].base for stage in stages for step in stage for x in step.inputs}
    parameters = [f"const float *{x}" for x in inputs] + [f"float *{y}" for y in outputs]
    shapes = program.input_shapes[1:] + program.output_shapes[1:]
    described = guide(program)
    sources = {
        f"{name}.{suffix}": environment.get_template(f"model.{suffix}.jinja").render(
            name=name,
            prefix=prefix,
            signature=program.signature,
            names=program.output_names,
            output_shape=program.output_shape,
            further=dict(zip(inputs[1:] + outputs[1:], shapes, strict=True)),
            parameters=", ".join(parameters),
            unread=[name for name in inputs if name not in read],
            guide=described,
            stages=stages,
            tables=arrays,
            arena=arena,
            constants=[0, *(x.nbytes for each in arrays.values() for x in each.values())],
        )
        for suffix in "ch"
    }
    names = sum(len(name.encode()) + 1 + _POINTER_BYTES for name in program.output_names)
    check = tried(program, sources, prefix, name, allow_worse)
    return Footprint(
        write_files(folder, sources),
        flash=sum(map(nbytes, arrays.values())) + names,
        ram=4 * arena,
        note="Flash counts weights, tables and class names, but not machine code. RAM counts "
        "the static buffers, but not the stack or the caller's input and logits.",
        check=check,
    )


def _kind(step: Step) -> str:
    """The name of the step's kernel: "adaptive_pool" for an `AdaptivePool`."""
    return re.sub(r"\B([A-Z])", r"_\1", type(step.op).__name__).lower()


def _arguments(step: Step, buffers: dict[int, Buffer]) -> str:
    """What the step's function is called with, where `c` is the channel being made."""

    def pointer(value: Value, to_channel: bool) -> str:
        buffer = buffers[value.number]
        terms = [buffer.base, str(buffer.offset)] if buffer.offset else [buffer.base]
        if to_channel and not buffer.one_channel and value.shape[0] > 1:
            terms.append(f"c * {value.plane}" if value.plane > 1 else "c")
        return " + ".join(terms)

    by_channel = isinstance(step.op, MAKES_ONE_CHANNEL)
    inputs = [pointer(x, isinstance(step.op, READS_ONE_CHANNEL)) for x in step.inputs]
    return ", ".join([*inputs, pointer(step.output, by_channel)])

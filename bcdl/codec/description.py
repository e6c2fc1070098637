"""What a file says about its model beside the computation: the task, names, the usual inputs,
and the ranges of its activations.

Each function serves both directions. A reader passes blanks, which the decoder ignores.
"""

import struct
from collections.abc import Sequence
from dataclasses import replace
from math import ceil, floor, frexp, inf, ldexp
from typing import get_args

from bcdl.codec.coder import Coder
from bcdl.codec.text import Names
from bcdl.errors import require
from bcdl.graph import limits
from bcdl.graph.build import Build
from bcdl.graph.ops import LogMel
from bcdl.graph.program import Column, Cutting, Extent, Program, Range, Signature, Usual
from bcdl.graph.steps import MAX_CODE, code_of, step_of
from bcdl.tasks import Kind
from bcdl.tasks.task import Task

_KINDS = get_args(Kind)
_RANGE_BITS = 5  # the usual range is 16 to 32 units wide, and its mean is kept to half a unit
_PIXEL_EXPONENT = 3  # of the unit for 0..255


def code_program(coder: Coder, program: Program) -> Program:
    name, signature = Names(coder), program.signature
    task = code_task(coder, name, program.task)
    if task and task.names:
        outputs = len(replace(task, names=()).named(task.width(program.output_shape)))
        require(len(task.names) == outputs, "each output needs a name")
    columns = _code_columns(coder, name, signature)
    usual = (
        _code_usual(coder, signature.usual) if coder.flag("usual", bool(signature.usual)) else None
    )
    keywords = _code_names(coder, name, "keywords", program.keywords)
    rates = (op.rate for op, inputs in program.nodes if isinstance(op, LogMel) and inputs == (0,))
    signature = replace(signature, columns=columns, usual=usual, rate=next(rates, 0))
    features = len(signature.feature_names)
    fits = not columns or signature.shape in ((features,), (features, signature.window))
    require(fits, "each input needs a column")
    if signature.window:
        signature = replace(signature, cutting=_code_cutting(coder, name, signature.cutting))
    ranged = coder.flag("ranges", bool(program.ranges) or program.build != Build())
    if ranged and coder.version >= 3:
        program = replace(program, build=_code_build(coder, program.build))
        ranged = coder.flag("measured", bool(program.ranges))
    ranges = _code_ranges(coder, program) if ranged else ()
    if ranges and coder.version >= 3:
        program = _code_input_cells(coder, program)
    if coder.version >= 3 and coder.flag("runtime", bool(program.runtime_bits)):
        program = replace(program, runtime_bits=4 << coder.flag("8", program.runtime_bits == 8))
    return replace(program, signature=signature, task=task, keywords=keywords, ranges=ranges)


def code_task(coder: Coder, name: Names, task: Task | None) -> Task | None:
    if not coder.flag("task", task is not None):
        return None
    task = task or Task()
    position = coder.natural("kind", _KINDS.index(task.kind))
    require(position < len(_KINDS), "an unknown task")
    options = [coder.flag("task option", flag) for flag in (task.probabilities, task.last_axis)]
    return Task(_KINDS[position], _code_names(coder, name, "names", task.names), *options)


def _code_names(coder: Coder, name: Names, what: str, names: Sequence[str]) -> tuple[str, ...]:
    count = limits.within(what, coder.natural(what, len(names)), limits.MAX_CHANNELS)
    return tuple(map(name, names or [""] * count))


def _code_columns(coder: Coder, name: Names, signature: Signature) -> tuple[Column, ...]:
    given = signature.columns
    names = _code_names(coder, name, "columns", [column.name for column in given])
    return tuple(
        Column(title, _code_names(coder, name, "categories", column.categories))
        for title, column in zip(names, given or map(Column, names), strict=True)
    )


def _code_usual(coder: Coder, usual: Usual | None) -> Usual:
    low, mean, high = usual or Usual(0, 0, 1)
    exponent = frexp(max(high - low, abs(high) / 2**24, 1e-30))[1] - _RANGE_BITS
    exponent = _PIXEL_EXPONENT + coder.integer("unit", exponent - _PIXEL_EXPONENT)
    limits.within("a range's exponent", abs(exponent), 128)
    unit = ldexp(1, exponent)
    first = coder.integer("low", floor(low / unit))
    most = (1 << _RANGE_BITS) + 1
    width = most - coder.natural("width", max(0, most - ceil(high / unit) + first))
    middle = coder.raw(_RANGE_BITS + 1, min(max(round(2 * (mean / unit - first)), 0), 63))
    require(width >= 0, "the usual range is empty")
    return Usual(first * unit, (first + middle / 2) * unit, (first + width) * unit)


def _code_cutting(coder: Coder, name: Names, cutting: Cutting) -> Cutting:
    groups, pause = _code_names(coder, name, "groups", cutting.groups), 0.0
    if coder.flag("pause", bool(cutting.pause)):
        bits = coder.raw(64, int.from_bytes(struct.pack(">d", cutting.pause)))
        require(0 < (pause := struct.unpack(">d", bits.to_bytes(8))[0]) < inf, "a bad pause")
    return Cutting(groups, pause)


def _code_build(coder: Coder, build: Build) -> Build:
    speed = coder.flag("speed", build.optimize == "speed")
    return Build("speed" if speed else "size", *(coder.natural("limit", n) for n in build[1:]))


def _code_ranges(coder: Coder, program: Program) -> tuple[Range, ...]:
    """Each end is 0, or a step whose code is told from that of the last such end on its side."""
    codes = {"below": 0, "above": 0}

    def reach(side: str, value: float) -> float:
        if not coder.flag(side, value > 0):
            return 0.0
        codes[side] += coder.integer("reach", int(code_of(value)) - codes[side])
        limits.within("a range's code", abs(codes[side]), MAX_CODE)
        return float(step_of(codes[side]))

    ranges = program.ranges or [Range(0, 0)] * len(program.shapes)
    require(len(ranges) == len(program.shapes), "each value needs a range")
    return tuple(Range(-reach("below", -low), reach("above", high)) for low, high in ranges)


def _code_input_cells(coder: Coder, program: Program) -> Program:
    """Where integer C's input cells lie, if its range does not say."""
    if coder.flag("bytes", bool(program.byte_range)):
        ends = int.from_bytes(struct.pack(">2f", *program.byte_range or (0, 0)))
        low, high = struct.unpack(">2f", coder.raw(64, ends).to_bytes(8))
        require(-inf < low < high < inf, "the range of its bytes is empty")
        return replace(program, byte_range=(low, high))
    if not coder.flag("extents", bool(program.extents)):
        return program
    extents, exponent, halves = [], 0, 0
    for centre, reach in program.extents or [Extent(0, 1)] * program.shapes[program.entry][0]:
        exponent += coder.integer("exponent", frexp(reach)[1] - 1 - exponent)
        limits.within("a reach's exponent", abs(exponent), MAX_CODE // 8)
        halves += coder.integer("centre", round(2 * centre / reach) - halves)
        extents.append(Extent(ldexp(halves, exponent - 1), ldexp(1, exponent)))
    return replace(program, extents=tuple(extents))

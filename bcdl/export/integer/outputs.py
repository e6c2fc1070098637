"""Where a program's results are taken from."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from bcdl.graph import ops
from bcdl.graph.program import Node, Program

_CHANCES = (ops.Softmax(log=False), ops.Softmax(log=True), ops.Activation("sigmoid"))


class End(NamedTuple):
    value: int
    left_off: bool  # whether a softmax or sigmoid follows it


def without_chances(program: Program) -> tuple[Program, list[End]]:
    """The program whose outputs stop short of a last softmax or sigmoid."""
    task, nodes, further = program.task, list(program.nodes), program.ports(ops.Output)
    first = _end(program, len(nodes), () if task and task.kind == "regression" else _CHANCES)
    # Nothing tells what further outputs mean, and a sigmoid has an integer form.
    ends = [first, *(_end(program, nodes[index].inputs[0], _CHANCES[:2]) for index in further)]
    for index, end in zip(further, ends[1:], strict=True):
        nodes[index] = nodes[index]._replace(inputs=(end.value,))
    del nodes[max([first.value, *(index + 1 for index in further)]) :]
    if len(nodes) != first.value:
        nodes.append(Node(ops.Reshape(program.shapes[first.value]), (first.value,)))
    task = replace(task, probabilities=False) if task and first.left_off else task
    return replace(program, nodes=tuple(nodes), task=task), ends


def readers(program: Program, ends: list[End]) -> Counter[int]:
    """How often each value is read on the way to these, each of which is read once more."""
    counts = Counter(end.value for end in ends)
    for value in range(len(program.nodes), 0, -1):
        counts.update(program.nodes[value - 1].inputs if counts[value] else ())
    return counts


def _end(program: Program, value: int, chances: tuple[ops.Op, ...]) -> End:
    left_off = False
    while value > program.entry:
        op, inputs = program.nodes[value - 1]
        if isinstance(op, ops.Softmax | ops.Activation) and op in chances and not left_off:
            left_off = True
        elif not isinstance(op, ops.Reshape | ops.Output):
            break
        value = inputs[0]
    return End(value, left_off)

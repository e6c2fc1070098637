"""Removes the channels that cannot change the outputs.

It looks only at zeros, so it serves every method. Going forward, constant channels are folded
into the next bias. Going backward, each op is cut down to what is still read.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bcdl.graph import ops
from bcdl.graph.ops.base import Cut, Mask, at_least_one, nonzero_rows
from bcdl.graph.program import Node, Program
from bcdl.graph.weights import Array, along_channels


def shrink(program: Program) -> Program:
    nodes: list[Node] = []
    held = {0: (0, np.ones(program.shapes[0][0], bool))}  # old value: new value, its channels

    def emit(op: ops.Op | None, *inputs: int) -> int:
        if op is None or (isinstance(op, ops.Take | ops.Spread) and op.mask.all()):
            return inputs[0]
        nodes.append(Node(op, inputs))
        return len(nodes)

    def fetch(old: int, wanted: Mask) -> int:
        value, present = held[old]  # what is wanted but absent is zero, or does not matter
        return emit(ops.Spread(present[wanted]), emit(ops.Take(wanted[present]), value))

    for index, cut in sorted(_live_cuts(program).items()):
        inputs = zip(program.nodes[index].inputs, cut.read, strict=True)
        values = [fetch(old, read) for old, read in inputs if read.any()]
        held[index + 1] = (emit(cut.op, *values), cut.made)
    result = fetch(len(program.nodes), np.ones(program.shapes[-1][0], bool))
    if result != len(nodes):
        emit(ops.Reshape(program.shapes[-1]), result)
    return replace(program, nodes=tuple(nodes))


def is_constant(program: Program) -> bool:
    """Whether the first output has stopped depending on the inputs."""
    return not np.isnan(_fold_constants(program)[1][-1]).any()


def needed_units(program: Program, silent: Mapping[int, Mask]) -> dict[int, tuple[Mask, Mask]]:
    """For each layer that the outputs need, the rows that it makes and the channels that it reads.
    `silent` marks, for some layers, the rows whose output is known to be zero."""
    zero = [silent.get(value - 1, np.zeros(s[0], bool)) for value, s in enumerate(program.shapes)]
    cuts = _cuts(program, zero)
    return {i: (cuts[i].made, cuts[i].read[0]) for i in program.layers if i in cuts}


def unused_inputs(program: Program) -> list[Mask]:
    """For each input, in its own shape, the numbers that were pruned away: they cannot affect any
    output. It follows single numbers up to the first op that mixes them, and channels after."""
    used: dict[int, Array] = {len(program.nodes): np.ones((), bool)}
    for index, cut in _live_cuts(program).items():
        op, inputs = program.nodes[index]
        for value, channels in zip(inputs, cut.needed or cut.read, strict=True):
            shape = program.shapes[value]
            numbers = along_channels(channels, len(shape))
            if isinstance(op, ops.Reshape | ops.Activation | ops.Affine) and index + 1 in used:
                numbers = np.broadcast_to(used[index + 1], program.shapes[index + 1]).reshape(shape)
            used[value] = used.get(value, False) | numbers
    values = [0, *(index + 1 for index in program.ports(ops.Input))]
    masks = [~np.broadcast_to(used.get(value, False), program.shapes[value]) for value in values]
    if program.signature.layout == "channels_last":
        masks[0] = np.moveaxis(masks[0], 0, -1)
    return [mask.reshape(shape) for mask, shape in zip(masks, program.input_shapes, strict=True)]


def _live_cuts(program: Program) -> dict[int, Cut]:
    program, constants = _fold_constants(program)
    return _cuts(program, [~nonzero_rows(x[0]) for x in constants])


def _fold_constants(program: Program) -> tuple[Program, list[Array]]:
    """Runs one example of NaNs: whatever comes out as a number does not depend on the input."""
    values: list[Array] = [np.full((1, *program.shapes[0]), np.nan, np.float32)]
    nodes = []
    for op, inputs in program.nodes:
        xs = [values[value] for value in inputs]
        op = op.absorbing(*xs) if isinstance(op, ops.Layer) else op
        nodes.append(Node(op, inputs))
        with np.errstate(invalid="ignore", divide="ignore"):
            values.append(op.constants(*xs))
    return replace(program, nodes=tuple(nodes)), values


def _cuts(program: Program, zero: list[Mask]) -> dict[int, Cut]:
    """Works back from the outputs. Channels marked `zero` need not be made, even if read."""
    wanted = [np.zeros(shape[0], bool) for shape in program.shapes]
    wanted[-1][:] = True
    cuts = {}
    for index, (op, inputs) in reversed(list(enumerate(program.nodes))):
        if wanted[index + 1].any() or isinstance(op, ops.Port):
            cut = cuts[index] = op.cut(wanted[index + 1], *program.sources(index))
            for value, needed in zip(inputs, cut.needed or cut.read, strict=True):
                wanted[value] |= at_least_one(needed & ~zero[value], needed)
    return cuts

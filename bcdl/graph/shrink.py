"""Removes the channels that cannot change the output.

It looks only at zeros, so it serves every method. Going forward, constant channels are folded
into the next bias. Going backward, what is still read is marked. Then every op is sliced.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from bcdl.graph import interpreter, ops
from bcdl.graph.ops import Mask, Shape
from bcdl.graph.program import Node, Program
from bcdl.graph.weights import Array, Weights, along_channels


class Slice(NamedTuple):
    """The channels that a node still makes, and those it reads of each input."""

    made: Mask
    read: list[Mask]


def shrink(program: Program) -> Program:
    program, constants = _fold_constants(program)
    slices = _slices(program, [~_nonzero_rows(x[0]) for x in constants])
    nodes: list[Node] = []
    held = {0: (0, np.ones(program.shapes[0][0], bool))}  # old value: new value, its channels

    def emit(op: ops.Op | None, *inputs: int) -> int:
        if op is None or (isinstance(op, ops.Take | ops.Spread) and op.mask.all()):
            return inputs[0]
        nodes.append(Node(op, inputs))
        return len(nodes)

    def fetch(old: int, wanted: Mask) -> int:
        value, present = held[old]  # what is wanted but absent is known to be zero
        return emit(ops.Spread(present[wanted]), emit(ops.Take(wanted[present]), value))

    for index, cut in sorted(slices.items()):
        op, inputs = program.nodes[index]
        values = [
            fetch(old, read) for old, read in zip(inputs, cut.read, strict=True) if read.any()
        ]
        held[index + 1] = (emit(_sliced(op, cut), *values), cut.made)
    fetch(len(program.nodes), np.ones(program.shapes[-1][0], bool))
    return replace(program, nodes=tuple(nodes))


def is_constant(program: Program) -> bool:
    """Whether the output has stopped depending on the input."""
    return not np.isnan(_fold_constants(program)[1][-1]).any()


def needed_units(program: Program, silent: Mapping[int, Mask]) -> dict[int, tuple[Mask, Mask]]:
    """For each layer that the output needs, the rows that it makes and the channels that it reads.
    `silent` marks, for some layers, the rows whose output is known to be zero."""
    zero = [silent.get(value - 1, np.zeros(s[0], bool)) for value, s in enumerate(program.shapes)]
    slices = _slices(program, zero)
    return {i: (slices[i].made, slices[i].read[0]) for i in program.layers if i in slices}


def _nonzero_rows(x: Array) -> Mask:
    return np.asarray(x.reshape(len(x), -1).any(1))


def _fold_constants(program: Program) -> tuple[Program, list[Array]]:
    """Runs one example of NaNs: whatever comes out as a number does not depend on the input."""
    values = [np.full((1, *program.shapes[0]), np.nan, np.float32)]
    folded = {}
    for index, (op, inputs) in enumerate(program.nodes):
        if isinstance(op, ops.Layer):
            x = values[inputs[0]]
            weights = folded[index] = _absorb(op, x.reshape(x.shape[1], -1))
            varies = _nonzero_rows(weights.values)
            shape = program.shapes[index + 1]
            levels = along_channels(np.where(varies, np.nan, weights.bias), len(shape))
            values.append(np.broadcast_to(levels, (1, *shape)))
        else:
            with np.errstate(invalid="ignore"):
                values.append(interpreter.apply(op, *(values[value] for value in inputs)))
    return program.with_weights(folded), values


def _absorb(layer: ops.Layer, channels: Array) -> Weights:
    """Moves constant input channels into the bias. Next to zero padding only 0 is constant."""
    old = layer.weights
    padded = isinstance(layer, ops.Conv) and layer.padded
    constant = (channels == (0 if padded else channels[:, :1])).all(1)
    if not constant.any():
        return old
    rows, columns = old.values.shape[:2]

    def by_row(per_channel: Array) -> Array:
        groups = per_channel.reshape(-1, columns)
        return groups.repeat(rows // len(groups), 0)

    levels = by_row(np.where(constant, channels[:, 0], 0))
    bias = old.bias + (old.real.reshape(rows, columns, -1).sum(2) * levels).sum(1)
    values = old.values.copy()
    values[by_row(constant)] = 0
    return replace(old, values=values, bias=bias.astype(old.bias.dtype))


def _slices(program: Program, zero: list[Mask]) -> dict[int, Slice]:
    """Works back from the output. Channels marked `zero` need not be made, even if read."""
    wanted = [np.zeros(shape[0], bool) for shape in program.shapes]
    wanted[-1][:] = True
    slices = {}
    for index, (op, inputs) in reversed(list(enumerate(program.nodes))):
        if wanted[index + 1].any():
            sources = [program.shapes[value] for value in inputs]
            slices[index] = _slice(op, wanted[index + 1], sources)
            for value, read in zip(inputs, slices[index].read, strict=True):
                wanted[value] |= _at_least_one(read & ~zero[value], read)
    return slices


def _at_least_one(mask: Mask, among: Mask) -> Mask:
    """No tensor may be empty, so a branch that is wholly dead keeps one channel."""
    return mask if mask.any() else among & (among.cumsum() == 1)


def _slice(op: ops.Op, wanted: Mask, sources: list[Shape]) -> Slice:
    everything = np.ones(sources[0][0], bool)
    match op:
        case ops.Dense() | ops.Conv():
            # The groups that stay must keep the same rows, and the same columns.
            values = op.weights.values
            grid = wanted.reshape(len(everything) // values.shape[1], -1)
            made = np.outer(grid.any(1), grid.any(0)).ravel()
            used = _nonzero_rows(values[made].swapaxes(0, 1))
            columns = _at_least_one(used, np.ones_like(used))
            return Slice(made, [np.outer(grid.any(1), columns).ravel()])
        case ops.Reshape():
            numbers = wanted.repeat(prod(op.target[1:]))
            read = _nonzero_rows(numbers.reshape(len(everything), -1))
            arriving = read.repeat(prod(sources[0][1:])).reshape(len(wanted), -1)
            if (arriving.all(1) == arriving.any(1)).all():
                return Slice(_nonzero_rows(arriving), [read])
            return Slice(np.ones_like(wanted), [everything])
        case ops.Softmax():
            return Slice(everything, [everything])
        case ops.Take():
            read = np.zeros_like(op.mask)
            read[op.mask] = wanted
            return Slice(wanted, [read])
        case ops.Spread():
            made = wanted | _at_least_one(wanted & op.mask, op.mask)
            return Slice(made, [made[op.mask]])
        case ops.Concat():
            return Slice(wanted, np.split(wanted, np.cumsum([shape[0] for shape in sources])[:-1]))
    return Slice(wanted, [wanted] * len(sources))


def _sliced(op: ops.Op, cut: Slice) -> ops.Op | None:
    """The op on the remaining channels alone, or None where nothing is left for it to do."""
    match op:
        case ops.Dense() | ops.Conv():
            old, rows = op.weights, cut.made
            groups = cut.read[0].reshape(-1, old.values.shape[1])
            columns = groups.any(0)
            step = old.step if len(old.step) == 1 else old.step[rows]
            weights = replace(
                old, values=old.values[rows][:, columns], step=step, bias=old.bias[rows]
            )
            origin = op.origin and op.origin._replace(
                rows=op.origin.rows[rows], columns=op.origin.columns[columns]
            )
            op = replace(op, weights=weights, origin=origin)
            return replace(op, groups=int(groups.any(1).sum())) if isinstance(op, ops.Conv) else op
        case ops.Affine() if len(op.scale) > 1:
            return ops.Affine(op.scale[cut.made], op.shift[cut.made])
        case ops.Reshape():
            return ops.Reshape((int(cut.made.sum()), *op.target[1:]))
        case ops.Spread():
            return ops.Spread(op.mask[cut.made])
        case ops.Take():
            return None
        case ops.Concat() if sum(read.any() for read in cut.read) == 1:
            return None
    return op

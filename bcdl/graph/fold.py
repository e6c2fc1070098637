"""Folds BatchNorm and input scaling into the layer beside them, where that is exact."""

from dataclasses import replace

import numpy as np

from bcdl.graph.ops import Affine, Conv, Layer, Reshape
from bcdl.graph.program import Node, Program
from bcdl.graph.weights import FloatWeights, Weights, along_channels


def fold_affines(program: Program) -> Program:
    index = 0
    while index < len(program.nodes):
        op = program.nodes[index].op
        folded = None
        if isinstance(op, Affine):
            folded = _into_writer(program, index, op) or _into_reader(program, index, op)
        if folded:
            program = _without(program.with_weights(folded), index)
        else:
            index += 1
    return program


def _into_writer(program: Program, index: int, affine: Affine) -> dict[int, Weights] | None:
    (source,) = program.nodes[index].inputs
    layer = program.layers.get(source - 1)
    if layer is None or _readers(program, source) != [index]:
        return None
    # The gain goes in the step, so that rounding treats rows alike whatever BatchNorm did to them.
    old, scale = layer.weights, affine.scale
    values = old.values * along_channels(np.sign(scale), old.values.ndim)
    step = old.step * np.where(scale == 0, 1, np.abs(scale))
    return {source - 1: FloatWeights(values, step, old.bias * scale + affine.shift)}


def _into_reader(program: Program, index: int, affine: Affine) -> dict[int, Weights] | None:
    """For pixels this also puts the background at 0, where rounding errors cannot pile up."""
    if len(affine.scale) > 1 or affine.scale[0] <= 0:
        return None
    while len(readers := _readers(program, index + 1)) == 1:
        (index,) = readers
        op = program.nodes[index].op
        if isinstance(op, Layer) and not (isinstance(op, Conv) and op.padded and affine.shift[0]):
            old = op.weights
            bias = old.bias + affine.shift * old.real.reshape(len(old.bias), -1).sum(1)
            return {index: FloatWeights(old.values, old.step * affine.scale, bias)}
        if not isinstance(op, Reshape):
            break
    return None


def _readers(program: Program, value: int) -> list[int]:
    return [index for index, node in enumerate(program.nodes) if value in node.inputs]


def _without(program: Program, index: int) -> Program:
    """Drops a node, whose readers then read its input."""
    (source,) = program.nodes[index].inputs
    renumbered = [*range(index + 1), source, *range(index + 1, len(program.nodes))]
    nodes = [Node(op, tuple(renumbered[value] for value in inputs)) for op, inputs in program.nodes]
    return replace(program, nodes=(*nodes[:index], *nodes[index + 1 :]))

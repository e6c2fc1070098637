"""Merges each op that costs bytes into its neighbour, where that is exact: BatchNorm and other
scaling into the layer beside it, and zero padding into a convolution."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bcdl.graph.ops import Affine, Conv, Layer, Op, Pad, Port, Reshape
from bcdl.graph.program import Node, Program
from bcdl.graph.weights import Weights, along_channels

# A shift that is folded into a reader multiplies the rounding error of its weights. Within this
# many of the input's standard deviations, it does no more harm than the input itself.
_HARMLESS_SHIFT = 2

Change = tuple[int, Op] | None  # the neighbour's node, and its new op


def fold(program: Program, spreads: Mapping[int, float]) -> Program:
    """Also drops what nothing reads. `spreads` has the standard deviations of the inputs."""
    # While nodes go, a last reader keeps track of the first output.
    nodes = [*program.nodes, Node(Reshape(program.shapes[-1]), (len(program.nodes),))]
    for index in reversed(range(len(nodes) - 1)):
        if not isinstance(nodes[index].op, Port) and not _readers(nodes, index + 1):
            nodes = _without(nodes, index)
    index = 0
    while index < len(nodes):
        op, inputs = nodes[index]
        change = None
        if isinstance(op, Affine):
            change = (
                _into_writer(nodes, index, op)
                or _into_affine(nodes, index, op)
                or _into_reader(nodes, index, op, spreads.get(inputs[0], 0))
            )
        elif isinstance(op, Pad):
            change = _into_conv(nodes, index, op)
        if change:
            neighbour, merged = change
            nodes[neighbour] = Node(merged, nodes[neighbour].inputs)
            nodes = _without(nodes, index)
        else:
            index += 1
    ends_there = nodes[-1].inputs == (len(nodes) - 1,)
    return replace(program, nodes=tuple(nodes[:-1] if ends_there else nodes))


def _into_writer(nodes: list[Node], index: int, affine: Affine) -> Change:
    (source,) = nodes[index].inputs
    layer = nodes[source - 1].op
    if not (source and isinstance(layer, Layer) and _readers(nodes, source) == [index]):
        return None
    # The gain goes in the step, so that rounding treats rows alike whatever BatchNorm did to them.
    old, scale = layer.weights, affine.scale
    values = old.values * along_channels(np.sign(scale), old.values.ndim)
    step = old.step * np.where(scale == 0, 1, np.abs(scale))
    weights = Weights(values, step, old.bias * scale + affine.shift)
    return source - 1, replace(layer, weights=weights)


def _into_affine(nodes: list[Node], index: int, first: Affine) -> Change:
    reader, second = _only_reader(nodes, index)
    if not isinstance(second, Affine):
        return None
    merged = Affine(first.scale * second.scale, first.shift * second.scale + second.shift)
    return reader, merged.snapped()


def _into_reader(nodes: list[Node], index: int, affine: Affine, spread: float) -> Change:
    """For pixels this also puts the background at 0, where rounding errors cannot pile up."""
    (scale, *others), (shift, *_) = affine.scale, affine.shift
    if others or scale <= 0 or abs(shift) > _HARMLESS_SHIFT * scale * spread:
        return None
    index, op = _only_reader(nodes, index)
    while isinstance(op, Reshape):
        index, op = _only_reader(nodes, index)
    if not isinstance(op, Layer) or (op.padded and shift):
        return None
    old = op.weights
    bias = old.bias + shift * old.real.reshape(len(old.bias), -1).sum(1)
    return index, replace(op, weights=Weights(old.values, old.step * scale, bias))


def _into_conv(nodes: list[Node], index: int, pad: Pad) -> Change:
    reader, conv = _only_reader(nodes, index)
    if not isinstance(conv, Conv) or pad.mode != "constant" or pad.fill:
        return None
    rows, columns = map(tuple, np.add(conv.padding, pad.padding).tolist())
    return reader, replace(conv, padding=(rows, columns))


def _readers(nodes: list[Node], value: int) -> list[int]:
    return [index for index in range(value, len(nodes)) if value in nodes[index].inputs]


def _only_reader(nodes: list[Node], index: int) -> tuple[int, Op | None]:
    readers = _readers(nodes, index + 1)
    return (readers[0], nodes[readers[0]].op) if len(readers) == 1 else (index, None)


def _without(nodes: list[Node], index: int) -> list[Node]:
    """Drops a node, whose readers then read its first input."""
    numbers = [*range(index + 1), nodes[index].inputs[0], *range(index + 1, len(nodes))]
    later = [Node(op, tuple(numbers[value] for value in xs)) for op, xs in nodes[index + 1 :]]
    return nodes[:index] + later

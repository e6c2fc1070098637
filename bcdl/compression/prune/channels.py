"""Meeting a limit on RAM. Zeros take as much of it as other values do, so whole channels must go:
those that matter least, of the maps that are alive when it is fullest."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from math import inf, prod

import numpy as np

from bcdl.compression.job import Job
from bcdl.compression.limits import Limits
from bcdl.compression.network.base import Key, Network
from bcdl.compression.network.graph import GraphNetwork
from bcdl.compression.quantize.nearest import Quantizer, rounded
from bcdl.export.integer import Firmware
from bcdl.graph import ops
from bcdl.graph.interpreter import each_output, predict
from bcdl.graph.program import Program
from bcdl.graph.ranges import with_ranges
from bcdl.graph.weights import Array, Weights
from bcdl.progress import progress

_BYTE = 127  # the largest weight that fits one

Rows = frozenset[tuple[int, int]]  # each is a layer's node, and a row of its weights


def narrow(job: Job, network: Network) -> Network:
    """All at once, for a file that is not retrained."""
    quantizer, limits = Quantizer(job.posteriors, network, None), job.budget.limits
    steps = quantizer.deviation_steps(0)  # RAM depends on the shapes, so any fine rounding serves

    def rounding(each: Network) -> Network:
        return rounded(quantizer.scaled(steps, each, max(job.limit, _BYTE)))

    return narrowed(network, limits.most["max_ram"], limits, rounding)


def narrowed(
    network: Network, max_ram: float, limits: Limits, rounding: Callable[[Network], Network]
) -> Network:
    """In its own shapes, with as many rows zeroed as fit it in, or else leave a working net.
    `rounding` makes integer weights of it, and shrinks it."""
    whole, examples = network.renumbered(), limits.rough.examples
    assert isinstance(whole, GraphNetwork)
    assert examples is not None
    before = _outputs(whole.program, examples)
    harms: dict[Rows, float] = {}

    def harm(rows: Rows) -> float:
        if rows not in harms:
            after = _outputs(_without(network, rows).program, examples)
            harms[rows] = float(np.square(after - before).mean())
        return harms[rows]

    small = rounding(whole)
    for _ in progress(count(), "Narrowing", unit="channel"):
        assert isinstance(small, GraphNetwork)
        firmware = Firmware(with_ranges(small.program, examples))
        if firmware.ram <= max_ram:
            break
        crowded = [buffer.value for buffer in firmware.layout.memory.crowded]
        savings = dict(_channels(small.program, crowded))
        rows = min(savings, key=lambda rows: harm(rows) / savings[rows], default=None)
        if rows is None or harms[rows] == inf:
            break
        narrower = _without(whole, rows)
        if (rounded := rounding(narrower)).is_constant or rounded.macs >= small.macs:
            harms[rows] = inf
        else:
            whole, small = narrower, rounded
    return network.with_weights(whole.weights)


def _outputs(program: Program, examples: Array) -> Array:
    return np.concatenate([*map(np.ravel, each_output(predict(program, examples)))])


def _channels(program: Program, values: list[int]) -> Iterator[tuple[Rows, int]]:
    """For each channel of these values that layers make: their rows, and its size."""
    for value in values:
        channels, *sides = program.shapes[value]
        for wanted in np.eye(channels, dtype=bool):
            if rows := frozenset(_makers(program, value, wanted)):
                yield rows, prod(sides)


def _makers(program: Program, value: int, wanted: ops.Mask) -> Iterator[tuple[int, int]]:
    """The rows of the nearest layers behind these channels, as their origins number them."""
    masks = {value: wanted}
    while value := max(masks, default=0):
        (op, inputs), mask = program.nodes[value - 1], masks.pop(value)
        if isinstance(op, ops.Layer):
            assert op.origin
            yield from ((int(op.origin.name), row) for row in op.origin.rows[mask].tolist())
        elif mask.any():
            cut = op.cut(mask, *program.sources(value - 1))
            for source, needed in zip(inputs, cut.needed or cut.read, strict=True):
                masks[source] = masks.get(source, False) | needed


def _without(network: Network, rows: Rows) -> GraphNetwork:
    assert isinstance(network, GraphNetwork)
    weights: dict[Key, Weights] = {}
    for key in {key for key, _ in rows}:
        old, gone = network.weights[key], [row for layer, row in rows if layer == key]
        new = weights[key] = replace(old, values=old.values.copy(), bias=old.bias.copy())
        new.values[gone] = new.bias[gone] = 0
    return network.with_weights(weights)

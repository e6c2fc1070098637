"""Noticing integer C that does not follow its file, which no choice on the file's error sees."""

import numpy as np

from bcdl.export.integer.lowering import result
from bcdl.export.integer.plan import Plan
from bcdl.graph.interpreter import predict
from bcdl.graph.weights import Array

_FEWEST, _MOST = 8, 256  # examples; fewer show no spread
_NOTABLE = 0.15  # of an output's spread; activations of 8 bits usually cost a tenth of this


def unfaithful(twin: Plan, examples: Array) -> str | None:
    """A warning, if its outputs are far from the file's on these raw inputs."""
    program, (last, left_off) = twin.program, result(twin.program)
    if len(examples) < _FEWEST:
        return None
    x = np.asarray(examples[:: -(-len(examples) // _MOST)], np.float32)
    parts: list[Array] = []

    def watch(value: int, found: Array) -> None:
        if value == last:
            parts.append(found.astype(np.float64))

    predict(program, x, watch=watch)
    # Each quantity is judged by itself, and logits together.
    logits = program.task.kind != "regression" if program.task else left_off
    shape = len(x), 1 if logits else program.shapes[last][0], -1
    exact = np.concatenate(parts).reshape(shape)
    misses = np.square(twin.predict(x).reshape(shape) - exact).mean((0, 2))
    variances = exact.var((0, 2))
    worst = (misses[variances > 0] / variances[variances > 0]).max(initial=0) ** 0.5
    if worst <= _NOTABLE:
        return None
    return (
        f"The integer C is much worse than the file: it misses an output by {worst:.0%} of its "
        "spread. Values of very different sizes probably share a scale. Standardise the net's "
        "inputs, give task=regression if its outputs are quantities, or use the float C export."
    )

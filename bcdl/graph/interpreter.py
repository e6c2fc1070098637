"""Runs a program in numpy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bcdl.graph.limits import working_floats
from bcdl.graph.program import Program
from bcdl.graph.weights import Array

_CHUNK_FLOATS = 1 << 23  # batches run in pieces of about this much working memory


def predict(
    program: Program, *inputs: Array, watch: Callable[[int, Array], None] = lambda value, x: None
) -> Any:
    """Outputs for a batch of floats for each input: one array, or a tuple if there are several.
    `watch` sees each value, with its number."""

    def apply(index: int, xs: list[Array]) -> Array:
        watch(index + 1, y := program.nodes[index].op.apply(*xs))
        return y

    program.check_batches([x.shape for x in inputs])
    count, x = len(inputs[0]), program.entering(inputs[0])
    inputs = (x, *inputs[1:])
    chunk = max(1, _CHUNK_FLOATS // working_floats(program))
    outputs = tuple(np.empty((count, *shape), x.dtype) for shape in program.output_shapes)
    for start in range(0, count, chunk):
        rows = slice(start, start + chunk)
        watch(0, inputs[0][rows])
        pieces = program.run([x[rows] for x in inputs], apply)
        for output, piece in zip(outputs, pieces, strict=True):
            output[rows] = piece.reshape(output[rows].shape)
    return outputs if len(outputs) > 1 else outputs[0]


def each_output(outputs: Any) -> list[Array]:
    """Of what `predict` gives."""
    return list(outputs) if isinstance(outputs, tuple) else [outputs]

"""The range of each value of a program, which the integer export scales its activations to."""

from dataclasses import replace

import numpy as np

from bcdl.errors import require
from bcdl.graph.interpreter import predict
from bcdl.graph.program import Program, Range
from bcdl.graph.steps import code_of, step_of
from bcdl.graph.weights import Array

SAMPLE = 1024  # examples that are enough to measure on


def with_ranges(program: Program, *inputs: Array) -> Program:
    """Measures them on a batch for each input, and rounds them outwards to what a file stores."""
    reach = np.zeros((len(program.shapes), 2))

    def watch(value: int, x: Array) -> None:
        reach[value] = np.maximum(reach[value], (-x.min(), x.max()))

    require(len(inputs[0]), "Activation ranges cannot be measured on no examples. Give some.")
    with np.errstate(all="ignore"):
        predict(program, *(np.asarray(x, np.float32) for x in inputs), watch=watch)
    require(
        np.isfinite(reach).all(),
        "The model's activations are not finite on these examples. Give examples with no NaN or "
        "infinity, like those that it was trained on.",
    )
    codes = code_of(reach)
    reach = np.where(reach > 0, step_of(codes + (step_of(codes) < reach)), 0)
    return replace(program, ranges=tuple(Range(-below, above) for below, above in reach.tolist()))

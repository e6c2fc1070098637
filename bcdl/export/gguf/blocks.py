"""llama.cpp's blocks of 32 weights: a float16 step, then the values.

The gguf package would choose steps of its own, so they are packed here.
"""

from dataclasses import replace

import numpy as np

from bcdl.errors import require
from bcdl.graph.weights import Array, Weights

BLOCK, Q8_0_LIMIT = 32, 127
IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_OFF_GRID = "This file's weights are not on llama.cpp's grid. Compress the model with runtime=gguf."


def is_on_grid(weights: Weights) -> bool:
    """Its values are checked only when they are packed."""
    if weights.block != (1, BLOCK) or weights.levels not in ((), IQ4_NL):
        return False
    with np.errstate(over="ignore"):
        return np.array_equal(weights.step, weights.step.astype(np.float16))


def kind_of(weights: Weights) -> str:
    """Weights that are not yet rounded are the baseline that others are measured against."""
    if not weights.is_quantised:
        return "F16"
    require(is_on_grid(weights), _OFF_GRID)
    return "IQ4_NL" if weights.levels else "Q8_0"


def packed(weights: Weights) -> tuple[Array, Array]:
    """What is stored for each row, and the numbers that it stands for."""
    weights = replace(weights)  # which reads deferred values once
    if not weights.is_quantised:
        return (weights.real.astype(np.float16),) * 2
    require(np.abs(weights.values).max() <= Q8_0_LIMIT, _OFF_GRID)
    blocks = weights.values.reshape(weights.shape[0], -1, BLOCK).astype(np.int8)
    if weights.levels:  # byte j holds value j in its low half, and value j + 16 in its high half
        low, high = np.split(weights.indices(blocks).astype(np.uint8), 2, axis=2)
        blocks = low | high << 4
    steps = weights.step.astype("<f2").reshape(len(blocks), -1, 1)
    stored = np.concatenate([steps.view(np.uint8), blocks.view(np.uint8)], axis=2)
    return stored.reshape(len(blocks), -1), weights.real

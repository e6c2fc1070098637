"""llama.cpp's blocks of 32 weights: a float16 step, then the values.

The gguf package would choose steps of its own, so they are packed here.
"""

import numpy as np

from bcdl.errors import require
from bcdl.graph.weights import Array, Weights

BLOCK, Q8_0_LIMIT = 32, 127
IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def kind_of(weights: Weights) -> str:
    return "IQ4_NL" if weights.levels else "Q8_0"


def packed(weights: Weights) -> Array:
    """A row of bytes for each row."""
    values, step = weights.values, weights.step.reshape(len(weights.step), -1)
    fits = weights.block == (1, BLOCK) and np.array_equal(step, step.astype("<f2"))
    require(
        fits and weights.levels in ((), IQ4_NL) and np.abs(values).max() <= Q8_0_LIMIT,
        "This file's weights are not on llama.cpp's grid. Compress the model with runtime=gguf.",
    )
    blocks = values.reshape(len(values), -1, BLOCK).astype(np.int8)
    if weights.levels:  # byte j holds value j in its low half, and value j + 16 in its high half
        low, high = np.split(weights.indices(blocks).astype(np.uint8), 2, axis=2)
        blocks = low | high << 4
    parts = step.astype("<f2")[:, :, None].view(np.uint8), blocks.view(np.uint8)
    return np.concatenate(parts, axis=2).reshape(len(values), -1)

"""The steps that a file can store: eight to an octave, each exact in float32."""

import numpy as np
from numpy.typing import ArrayLike

from bcdl.graph.weights import Array

MAX_CODE = 8 * 60  # steps lie within 2^±60


def step_of(code: ArrayLike) -> Array:
    octave, eighths = np.divmod(np.asarray(code, np.int32), 8)
    return np.ldexp(1 + eighths / 8, octave).astype(np.float32)


def code_of(step: ArrayLike) -> Array:
    """The code of the nearest step."""
    fraction, exponent = np.frexp(np.asarray(step, np.float64))
    return np.clip(8 * exponent + np.rint(16 * fraction) - 16, -MAX_CODE, MAX_CODE).astype(np.int32)


def snap(step: ArrayLike) -> Array:
    return step_of(code_of(step))

"""Filters are smooth, so each weight of a kernel is predicted from the earlier ones.

What is coded is the distance from the nearest integer to the prediction, counted towards the side
that the prediction lies on. Coarse weights' predictions mostly round to zero, and that sign keeps
most of what they know.
"""

from math import prod

import numpy as np

from bcdl.codec.bulk_stream import ALPHABET
from bcdl.graph.limits import MAX_MAGNITUDE, within
from bcdl.graph.weights import Array

_MAX_COEFFICIENT = ALPHABET // 2
_SHIFT = 5  # coefficients are in 32nds
_MAX_TAPS = 64  # coefficients grow with the square of this
_SAMPLE_KERNELS = 1 << 13


def taps_of(shape: tuple[int, ...]) -> int:
    """The weights in one kernel of (outputs, inputs, *kernel), or 1 if it cannot be predicted."""
    taps = prod(shape[2:])
    return taps if taps <= _MAX_TAPS else 1


def fit(values: Array) -> Array:
    """Least-squares coefficients of each tap on the earlier ones: (1, 0), (2, 0), (2, 1), ..."""
    kernels = values.reshape(-1, taps_of(values.shape))
    sample = kernels[:: len(kernels) // _SAMPLE_KERNELS | 1].astype(np.float64)
    errors = np.eye(sample.shape[1])  # row i gives the error in tap i from all taps
    gram = sample.T @ sample + errors
    # Gaussian elimination by hand, because LAPACK's rounding differs between machines.
    for tap in range(len(gram)):
        factors = gram[tap + 1 :, tap, None] / max(gram[tap, tap], 1)
        gram[tap + 1 :] -= factors * gram[tap]
        errors[tap + 1 :] -= factors * errors[tap]
    coefficients = np.rint(-errors[np.tril_indices_from(errors, -1)] * (1 << _SHIFT))
    return coefficients.clip(-_MAX_COEFFICIENT, _MAX_COEFFICIENT).astype(np.int32)


def residuals(values: Array, coefficients: Array) -> Array:
    taps = _by_tap(values)
    for tap in reversed(range(1, len(taps))):
        nearest, side = _predict(taps[:tap], coefficients)
        taps[tap] = (taps[tap] - nearest) * side
    return taps.T.reshape(values.shape)


def restore(residuals: Array, coefficients: Array) -> Array:
    taps = _by_tap(residuals)
    for tap in range(1, len(taps)):
        nearest, side = _predict(taps[:tap], coefficients)
        taps[tap] = taps[tap] * side + nearest
        within("a weight", int(np.abs(taps[tap]).max()), MAX_MAGNITUDE)
    return taps.T.reshape(residuals.shape)


def _by_tap(values: Array) -> Array:
    return values.reshape(-1, taps_of(values.shape)).T.astype(np.int32, order="C")


def _predict(earlier: Array, coefficients: Array) -> tuple[Array, Array]:
    start = len(earlier) * (len(earlier) - 1) // 2
    total = np.einsum("t,tk->k", coefficients[start : start + len(earlier)], earlier)
    nearest = (total + (1 << _SHIFT - 1)) >> _SHIFT
    return nearest, (total - (nearest << _SHIFT)) >> 31 | 1

"""Noticing inputs that were prepared otherwise than a model's data was. No torch is needed."""

from collections.abc import Iterable

import numpy as np

from bcdl.data.arrays import check_finite
from bcdl.graph.ops import Affine, Take
from bcdl.graph.program import Program, Signature, Usual

_PRECISION = 0.07  # of each number that a file keeps
_STANDARD = 6.0  # standardised values, and those from 0 to 1, stay below this
_MANY = 32  # examples, which together are less extreme than one can be
_FAR = 25.0  # standard deviations, which even one example seldom strays
_LOPSIDED = 1 / 3  # images whose mean is this near to black, or to white, have a background
_SCALED_SOUND = (
    "These samples lie between -1 and 1, which is silence to a model that takes 16-bit values. "
    "Multiply them by 32768."
)


def measure_usual(batches: Iterable[np.ndarray]) -> Usual:
    """The range and mean of raw inputs."""
    low, high, total, count = np.inf, -np.inf, 0.0, 0
    for batch in batches:
        low, high = min(low, float(batch.min())), max(high, float(batch.max()))
        total, count = total + float(batch.sum(dtype=np.float64)), count + batch.size
    return Usual(low, total / count, high)


def suspicion(batch: np.ndarray, program: Program) -> str | None:
    """A warning about these raw inputs, if they call for one. NaN and infinity are errors."""
    check_finite("input", batch)
    return _unusual_column(batch, program) or unusual(batch, program.signature)


def _unusual_column(batch: np.ndarray, program: Program) -> str | None:
    """A table's model begins by standardising, which tells each column's mean and spread."""
    signature, (first, second) = program.signature, [*program.nodes, None, None][:2]
    if len(signature.shape) != 1 or not (first and batch.size):
        return None
    columns, op = np.arange(signature.shape[0]), first.op
    if isinstance(op, Take) and second and second.inputs == (1,):
        columns, op = columns[op.mask], second.op
    if not (
        isinstance(op, Affine) and (signature.columns or (len(op.scale) > 1 and op.shift.any()))
    ):
        return None
    middle = np.median(batch.reshape(len(batch), -1)[:, columns], 0)
    scale, shift = (np.broadcast_to(each, middle.shape) for each in (op.scale, op.shift))
    many, scaled = len(batch) >= _MANY, middle * scale
    far = np.abs(scaled + shift) > (_STANDARD if many else _FAR)
    shrunk = many & (np.abs(shift) > 1.5) & (scaled != 0) & (50 * np.abs(scaled) < np.abs(shift))
    for k in np.flatnonzero((far | shrunk) & (scale != 0))[:1]:
        name = signature.feature_names[columns[k]] if signature.columns else int(columns[k])
        return (
            f"Column {name!r} is about {middle[k]:.3g}, and in the model's data it was "
            f"{-shift[k] / scale[k]:.3g} give or take {1 / abs(scale[k]):.2g}. Give it in the "
            "same units, with no other scaling, or the answers may be wrong."
        )
    return None


def unusual(batch: np.ndarray, signature: Signature) -> str | None:
    """A warning, if this batch of raw inputs seems to be on another scale or inverted."""
    if signature.rate:  # any level of sound is usual
        scaled = np.abs(batch).max(initial=0) <= 1 and (batch != np.rint(batch)).any()
        return _SCALED_SOUND if scaled else None
    usual = signature.usual
    if usual is None or not batch.size:
        return None
    found, many = measure_usual([batch]), len(batch) >= _MANY
    images = signature.pixels or len(signature.net_shape) == 3
    if signature.pixels:
        usual = Usual(0, usual.mean, 255)
    span = usual.high - usual.low
    narrow = images and many and not signature.pixels and found.high - found.low < span / 3
    if narrow or _outside(batch, found, usual) or _shrunk(batch, found, usual):
        return (
            f"These inputs run from {found.low:.3g} to {found.high:.3g}, and the model's data ran "
            f"from about {usual.low:.3g} to {usual.high:.3g}. Give values as that data held them, "
            "with no other scaling, or the answers may be wrong."
        )
    if not images or span <= 0:
        return None
    before, now = ((values.mean - usual.low) / span for values in (usual, found))
    shades = ("light", "dark")
    if before > 0.5:
        before, now, shades = 1 - before, 1 - now, ("dark", "light")
    # The more of a usual image is background, the less an ordinary one strays.
    if before < _LOPSIDED and now > 0.5 + (before / 2 if many else before):
        return (
            f"These images are mostly {shades[0]} (mean {found.mean:.3g}), and the model's were "
            f"mostly {shades[1]} (mean {usual.mean:.3g}). If they are inverted, invert them back, "
            "or the answers may be wrong."
        )
    return None


def _outside(batch: np.ndarray, found: Usual, usual: Usual) -> bool:
    """Far beyond the range, or often negative where the data never was."""
    margin = usual.high - usual.low + _PRECISION * max(-usual.low, usual.high)
    if found.low < usual.low - margin or found.high > usual.high + margin:
        return True
    return usual.low >= 0 and bool(np.mean(batch < 0) > 0.2)


def _shrunk(batch: np.ndarray, found: Usual, usual: Usual) -> bool:
    """Small fractions, where the data's values were large. Small whole numbers may be counts."""
    largest = max(-found.low, found.high)
    if largest > _STANDARD or (batch == np.rint(batch.astype(np.float32))).all():
        return False
    if len(batch) >= _MANY and 50 * largest < min(-usual.low, usual.high):
        return True
    # Where a few huge values make the mean, one ordinary example may lie far below it.
    skewed = 20 * abs(usual.mean) < max(-usual.low, usual.high)
    return 4 * largest < abs(usual.mean) and (largest <= 1 or len(batch) >= _MANY or not skewed)

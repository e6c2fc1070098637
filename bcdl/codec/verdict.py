"""The check that travels in a file. Its length is fixed, so a file's size is known before it."""

from dataclasses import replace
from typing import Any, get_args

import numpy as np

from bcdl.errors import require
from bcdl.tasks.check import DATA, Check, Measure, Verdict

LENGTH = 5
_VERDICTS, _MEASURES = get_args(Verdict), get_args(Measure)
_HALF = np.dtype("<f2")
# These have no error of the model's own, so another figure takes its place.
_FIRST = {"cosine": "neighbours", "tokens": "divergence"}


def encode(check: Check) -> bytes:
    places = _VERDICTS.index(check.verdict), DATA.index(check.data), _MEASURES.index(check.measure)
    first = getattr(check, _FIRST.get(check.measure, "model_error"))
    figures = check.metrics or (first or 0, check.file_error or 0)
    with np.errstate(over="ignore"):
        halves = np.array(figures, _HALF)
    return bytes([places[0] | places[1] << 2 | places[2] << 4]) + halves.tobytes()


def decode(content: bytes) -> Check:
    verdict, data, measure = content[0] & 3, content[0] >> 2 & 3, content[0] >> 4
    require(data < len(DATA) and measure < len(_MEASURES), "its check is invalid")
    check = Check(_VERDICTS[verdict], data=DATA[data], measure=_MEASURES[measure])
    before, after = np.frombuffer(content[1:], _HALF).tolist()
    if check.verdict == "unchecked":
        return Check("unchecked")
    if check.measure == "metric":
        return replace(check, metrics=(before, after))
    first: dict[str, Any] = {"model_error": 0.0, _FIRST.get(check.measure, "model_error"): before}
    return replace(check, labelled=check.measure == "error", file_error=after, **first)

"""The check that travels in a file. Its length is fixed, so a file's size is known before it."""

from dataclasses import replace
from typing import get_args

import numpy as np

from bcdl.errors import require
from bcdl.tasks.check import DATA, Check, Measure, Verdict

LENGTH = 5
_VERDICTS, _MEASURES = get_args(Verdict), get_args(Measure)
_HALF = np.dtype("<f2")


def encode(check: Check) -> bytes:
    places = _VERDICTS.index(check.verdict), DATA.index(check.data), _MEASURES.index(check.measure)
    figures = check.metrics or (check.model_error or 0, check.file_error or 0)
    with np.errstate(over="ignore"):
        halves = np.array(figures, _HALF)
    return bytes([places[0] | places[1] << 2 | places[2] << 4]) + halves.tobytes()


def decode(content: bytes) -> Check:
    verdict, data, measure, spare = (content[0] >> shift & 3 for shift in (0, 2, 4, 6))
    require(data < len(DATA) and not spare, "its check is invalid")
    check = Check(_VERDICTS[verdict], data=DATA[data], measure=_MEASURES[measure])
    before, after = np.frombuffer(content[1:], _HALF).tolist()
    if check.verdict == "unchecked":
        return Check("unchecked")
    if check.measure == "metric":
        return replace(check, metrics=(before, after))
    return replace(check, labelled=check.measure == "error", model_error=before, file_error=after)

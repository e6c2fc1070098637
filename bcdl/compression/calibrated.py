"""The calibrated file: refitted and rounded from inputs alone, to the settings' budget."""

from functools import cache

import numpy as np

from bcdl.compression.calibration import Calibration
from bcdl.compression.choice import USUAL_POINTS, USUAL_SLACKS
from bcdl.compression.judge import Judge
from bcdl.compression.limits import Limits
from bcdl.compression.plain import last_passing
from bcdl.compression.quantize import largest
from bcdl.compression.settings import Settings
from bcdl.compression.subject import Subject
from bcdl.data.examples import Source

_EXAMPLES = 1024  # of labelled data, whose size was chosen for tuning; more add little
_FEWEST_BATCHES, _LARGEST_BATCH = 8, 64
_FAILED = 2  # how far past its allowance a file counts that fails on other grounds
_DIVERGENCES = (2 ** np.arange(2, -18, -1 / 6)).tolist()  # in nats, from coarse to fine


def calibration_of(
    subject: Subject, examples: Source, settings: Settings, seed: int
) -> Calibration[Subject]:
    if examples.batch(slice(0, 1))[1] is not None:
        examples = examples.at_most(_EXAMPLES)
    size = min(examples.batch_size, _LARGEST_BATCH, -(-len(examples) // _FEWEST_BATCHES))
    batches = (inputs for inputs, _ in subject.view(examples).batches(size))
    limit = largest(settings.bits)
    return Calibration(subject, batches, subject.task, examples.device, seed, limit)


def calibrated(
    calibration: Calibration[Subject], settings: Settings, judge: Judge, limits: Limits
) -> Subject:
    if settings.max_bytes and len(limits.most) == 1:
        return calibration.within_bytes(settings.max_bytes)
    if not settings.size_limits and limits.fit(usual := _usual(calibration, settings, judge)):
        return usual

    @cache
    def at(divergence: float) -> Subject:
        return calibration.rounded(calibration.price(divergence), quick=True)

    found = last_passing(_DIVERGENCES, lambda d: at(d).is_constant or limits.fit(at(d)))
    finer = (at(divergence) for divergence in _DIVERGENCES if divergence <= found)
    return next((subject for subject in finer if not subject.is_constant), at(found))


def _usual(calibration: Calibration[Subject], settings: Settings, judge: Judge) -> Subject:
    """The smallest within the error's budget, or else that loses next to nothing."""
    if (points := settings.max_error_increase) is not None:

        def increase(subject: Subject) -> float:
            kept = not subject.is_constant and judge.keeps_parts(subject, points)
            return max(judge.increase(subject), 0 if kept else _FAILED * points or 1)

        return calibration.within(increase, points)
    if settings.bits is not None:
        return calibration.rounded(0)

    allowed = calibration.usual_divergence
    allowed = min(allowed, USUAL_SLACKS * judge.slack) if judge.labelled else allowed

    def divergence(subject: Subject) -> float:
        kept = not subject.is_constant and judge.keeps_parts(subject, USUAL_POINTS)
        return max(judge(subject).divergence, 0 if kept else _FAILED * allowed)

    return calibration.within(divergence, allowed)

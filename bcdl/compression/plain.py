"""The paper's method: prune, shrink and round, choosing the threshold and step on validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf

import numpy as np

from bcdl.compression.judge import Judge
from bcdl.compression.limits import Limits
from bcdl.compression.prune import Trained
from bcdl.compression.quantize import Quantizer
from bcdl.compression.settings import Settings
from bcdl.compression.subject import Subject
from bcdl.data.examples import Source
from bcdl.errors import BcdlError, require

# Steps in posterior standard deviations, from fine to coarse.
FACTORS = (2 ** np.arange(-6, 8, 0.125)).tolist()
_BLIND_FACTOR = 0.25  # without data to choose on
_POINTS = 0.1  # that the error may rise by without a budget
_PRUNING_SHARE = 0.5  # of what may be lost; rounding gets the rest


@dataclass(frozen=True)
class Pruned:
    threshold: float | None
    subject: Subject  # in its original shapes
    quantizer: Quantizer  # holds it shrunk


def prune(trained: Trained, settings: Settings, judge: Judge | None, data: Source | None) -> Pruned:
    _require_alive(trained.dense, "Training", "Train on more data, or with less weight on the KL")
    threshold = settings.threshold
    require(
        threshold is None or trained.scores,
        "This method gives no pruning scores, so threshold has no effect. Leave it out.",
    )
    if threshold is None and judge and trained.scores:
        threshold = last_passing(
            trained.thresholds().tolist(),
            lambda t: harmless(trained.pruned(t).shrunk(), judge, settings, _PRUNING_SHARE),
        )
    elif threshold is None:
        threshold = trained.usual_threshold
    pruned = trained.pruned(inf if threshold is None else threshold)
    _require_alive(pruned, f"threshold={threshold}", "Raise the threshold, or leave it out")
    quantizer = Quantizer(trained, pruned.shrunk(), data)
    return Pruned(None if threshold == inf else threshold, pruned, quantizer)


def round_plainly(
    quantizer: Quantizer, settings: Settings, judge: Judge | None, limits: Limits
) -> tuple[float | None, Subject]:
    """The step, in posterior standard deviations, and the result."""
    factor = settings.step
    if settings.bits is not None:
        quantised = quantizer.by_width(settings.bits)
    else:
        if factor is None:
            factor = 0.0 if settings.size_limits else _usual_factor(quantizer, settings, judge)
            if limits.most:
                factor = _finest_within(quantizer, limits, [f for f in FACTORS if f >= factor])
        quantised = quantizer.by_deviation(factor)
    _require_alive(quantised, f"step={factor}", "Lower the step, or train on more data")
    return factor, quantised


def harmless(subject: Subject, judge: Judge, settings: Settings, share: float = 1) -> bool:
    """Whether it takes no more than this share of the error budget, or else of next to nothing.

    The loss and the divergence are there because they move smoothly, so that luck on a few
    validation examples cannot choose.
    """
    if subject.is_constant:
        return False
    if (points := settings.max_error_increase) is not None:
        return judge.increase(subject) <= share * points and judge.keeps_parts(subject, points)
    quality, slack = judge(subject), share * judge.slack
    if judge.labelled and judge.points(subject) > share * _POINTS:
        return False
    if judge.goal.knows_loss:
        close = quality.loss - judge.baseline.loss <= slack
        return close and quality.divergence <= slack * judge.trust and judge.keeps_parts(subject, 0)
    return quality.divergence <= slack and judge.keeps_parts(subject, 0)


def last_passing(options: Sequence[float], passes: Callable[[float], bool]) -> float:
    """Bisects options that go from safe to bold. If none passes, the first is the answer."""
    safe, bold = 0, len(options)
    while bold - safe > 1:
        middle = (safe + bold) // 2
        safe, bold = (middle, bold) if passes(options[middle]) else (safe, middle)
    return options[safe]


def _usual_factor(quantizer: Quantizer, settings: Settings, judge: Judge | None) -> float:
    if judge is None:
        return _BLIND_FACTOR
    return last_passing(FACTORS, lambda f: harmless(quantizer.by_deviation(f), judge, settings))


def _finest_within(quantizer: Quantizer, limits: Limits, factors: list[float]) -> float:
    """If no step fits, the coarsest that leaves a working net."""

    def fits_or_is_dead(factor: float) -> bool:
        subject = quantizer.by_deviation(factor)
        return subject.is_constant or limits.fit(subject)

    factor = last_passing(factors[::-1], fits_or_is_dead)
    dead = quantizer.by_deviation(factor).is_constant
    return FACTORS[max(0, FACTORS.index(factor) - dead)]


def _require_alive(subject: Subject, cause: str, remedy: str) -> None:
    if subject.is_constant:
        empty = [subject.origin(k).name for k, w in subject.weights.items() if not w.values.any()]
        what = f"empties layer {', '.join(empty)}" if empty else "cuts every path through the net"
        raise BcdlError(f"{cause} {what}. {remedy}.")

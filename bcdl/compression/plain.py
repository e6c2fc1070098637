"""The paper's method: prune, shrink and round, choosing the threshold and step on validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf

import numpy as np

from bcdl.codec.file import encode
from bcdl.compression.judge import Judge
from bcdl.compression.prune import Trained, name_of
from bcdl.compression.quantize import Quantizer
from bcdl.compression.settings import Settings
from bcdl.data.examples import Examples
from bcdl.errors import require
from bcdl.graph.program import Program
from bcdl.graph.shrink import is_constant, shrink

# Steps in posterior standard deviations, from fine to coarse.
FACTORS = (2 ** np.arange(-6, 8, 0.125)).tolist()
_BLIND_FACTOR = 0.25  # without data to choose on
# Without a budget, the error may rise by this many points. The loss may rise by this share, or
# this much: it moves smoothly, so it keeps luck on the validation set from choosing.
_POINTS, _LOSS_SHARE, _LOSS_FLOOR = 0.1, 0.04, 0.002


@dataclass(frozen=True)
class Plain:
    threshold: float | None
    factor: float | None
    pruned: Program
    quantizer: Quantizer  # holds the shrunk program
    quantised: Program


def compress_plainly(
    trained: Trained, settings: Settings, judge: Judge | None, data: Examples | None
) -> Plain:
    points = settings.max_error_increase

    def harmless(program: Program, share: float) -> bool:
        assert judge
        if is_constant(program):
            return False
        if points is not None:
            return judge.increase(program) <= share * points
        (error, loss), base = judge(program), judge.baseline
        slack = max(_LOSS_SHARE * abs(base.loss), _LOSS_FLOOR * judge.classifies)
        return error - base.error <= share * _POINTS + 1e-9 and loss - base.loss <= share * slack

    _require_alive(trained.dense, "Training", "Train on more data, or with less weight on the KL")
    threshold = settings.threshold
    require(
        threshold is None or trained.scores,
        "This method gives no pruning scores, so threshold has no effect. Leave it out.",
    )
    if threshold is None and judge and trained.scores:
        thresholds = trained.thresholds().tolist()
        threshold = last_passing(thresholds, lambda t: harmless(shrink(trained.pruned(t)), 0.5))
    elif threshold is None:
        threshold = trained.usual_threshold
    pruned = trained.pruned(inf if threshold is None else threshold)
    _require_alive(pruned, f"threshold={threshold}", "Raise the threshold, or leave it out")
    quantizer = Quantizer(trained, shrink(pruned), data)

    factor = settings.step
    if settings.bits is not None:
        quantised = quantizer.by_width(settings.bits)
    else:
        if factor is None and settings.max_bytes:
            factor = _finest_within(quantizer, settings.max_bytes)
        elif factor is None and judge:
            factor = last_passing(FACTORS, lambda f: harmless(quantizer.by_deviation(f), 1))
        factor = factor or _BLIND_FACTOR
        quantised = quantizer.by_deviation(factor)
    _require_alive(quantised, f"step={factor}", "Lower the step, or train on more data")
    return Plain(None if threshold == inf else threshold, factor, pruned, quantizer, quantised)


def last_passing(options: Sequence[float], passes: Callable[[float], bool]) -> float:
    """Bisects options that go from safe to bold. If none passes, the first is the answer."""
    safe, bold = 0, len(options)
    while bold - safe > 1:
        middle = (safe + bold) // 2
        safe, bold = (middle, bold) if passes(options[middle]) else (safe, middle)
    return options[safe]


def _finest_within(quantizer: Quantizer, max_bytes: int) -> float:
    """If no step fits, the coarsest that leaves a working net."""
    coarsest = last_passing(FACTORS, lambda f: not is_constant(quantizer.by_deviation(f)))
    return last_passing(
        [factor for factor in reversed(FACTORS) if factor <= coarsest],
        lambda factor: len(encode(quantizer.by_deviation(factor)).content) <= max_bytes,
    )


def _require_alive(program: Program, cause: str, remedy: str) -> None:
    if is_constant(program):
        empty = [name_of(op) for op in program.layers.values() if not op.weights.values.any()]
        what = f"empties layer {', '.join(empty)}" if empty else "cuts every path through the net"
        require(False, f"{cause} {what}. {remedy}.")

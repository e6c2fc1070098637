"""How good outputs are: overall, and for each class or output."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from bcdl.tasks.task import IGNORED, Task

Array = NDArray[Any]
_CALIBRATION_BINS = 15


@dataclass(frozen=True)
class Metrics:
    """`val_metrics` and `test_metrics` in a job's results. Those of other tasks are None."""

    error: float  # percent wrong; for regression, percent of each output's variance, averaged
    balanced_error: float | None = None  # the mean over classes, in percent
    recall: dict[str, float] | None = None  # in percent, for the classes that occur
    rmse: dict[str, float] | None = None
    r2: dict[str, float] | None = None


@dataclass(frozen=True)
class Part:
    """One class, one side of a label, or one regression output."""

    error: float  # percent, as `Metrics.error`
    count: int  # the answers that it is measured on
    kind: Literal["class", "output"] = "class"

    def joined(self, other: "Part") -> "Part":
        count = self.count + other.count
        return Part((self.error * self.count + other.error * other.count) / count, count, self.kind)


@dataclass(frozen=True)
class Scores:
    metrics: Metrics
    parts: dict[str, Part]
    nll: float  # nats for each answer; for regression, a Gaussian's with the residuals' variance
    blind_error: float  # that of the best constant answer
    ece: float = 0.0  # the mean gap between confidence and accuracy, from 0 to 1
    calibration: list[dict[str, float]] = field(default_factory=list)  # the bins with examples
    counts: dict[str, int] = field(default_factory=dict)  # of every class, even an absent one

    @property
    def error(self) -> float:
        return self.metrics.error

    @property
    def at_chance(self) -> bool:
        """Whether a constant answer is as good, both overall and class by class. A detector of a
        rare class may well make more errors than a constant, and yet be far from chance."""
        if self.error < self.blind_error - 1e-9 or self.metrics.balanced_error is None:
            return self.error >= self.blind_error - 1e-9
        labels = len(self.parts) > len(self.metrics.recall or ())
        chance = 1 / (2 if labels else len(self.parts))
        variance = sum(chance * (1 - chance) / part.count for part in self.parts.values())
        margin = 2 * variance**0.5 / len(self.parts)  # two standard errors
        return chance < 1 and self.metrics.balanced_error >= 100 * (1 - chance - margin)


def score(task: Task, batches: Iterable[tuple[Array, Array]]) -> Scores:
    """From batches of (outputs, targets). Only sums are kept, so outputs may be of any size."""
    summed = _sum_errors if task.kind == "regression" else _sum_answers
    totals: Any = None
    for outputs, targets in batches:
        sums = summed(task, outputs, task.target_rows(targets, outputs))
        totals = sums if totals is None else [a + b for a, b in zip(totals, sums, strict=True)]
    return (_regression if task.kind == "regression" else _classes)(task, *totals)


def _sum_answers(task: Task, outputs: Array, targets: Array) -> list[Array]:
    """A classifier is one question with many classes, and labels are many questions with two."""
    logs = task.log_chances(outputs)
    questions, classes = (1, *logs.shape[1:])[-2:]
    known = targets.ravel() != IGNORED
    truth = (targets.ravel()[known] + 0.5).astype(np.int64)  # soft labels count as the nearer
    logs = logs.reshape(-1, classes)[known]
    place = np.flatnonzero(known) % questions * classes + truth
    right, confidence = logs.argmax(1) == truth, np.exp(logs.max(1).astype(np.float64))
    bins = np.nan_to_num(confidence * _CALIBRATION_BINS).astype(int).clip(0, _CALIBRATION_BINS - 1)
    by_class = (np.bincount(place, w, questions * classes) for w in (None, right))
    return [
        *(sums.reshape(questions, classes) for sums in by_class),
        -logs[np.arange(len(truth)), truth].sum(dtype=np.float64),
        np.array([np.bincount(bins, w, _CALIBRATION_BINS) for w in (None, confidence, right)]),
    ]


def _classes(task: Task, counts: Array, hits: Array, nats: Array, bins: Array) -> Scores:
    total = counts.sum()
    names = sides = task.named(counts.shape[task.has_classes])
    if not task.has_classes:
        sides = tuple(side for name in names for side in (f"not {name}", name))
    parts = {
        name: Part(float(100 * (count - hit) / count), int(count))
        for name, count, hit in zip(sides, counts.flat, hits.flat, strict=True)
        if count
    }
    metrics = Metrics(
        float(100 * (total - hits.sum()) / total),
        float(np.mean([part.error for part in parts.values()])),
        {name: 100 - parts[name].error for name in names if name in parts},
    )
    calibration = [
        {"confidence": sure / count, "accuracy": right / count, "count": int(count)}
        for count, sure, right in bins.T.tolist()
        if count
    ]
    blind = float(100 * (total - counts.max(1).sum()) / total)
    ece = float(np.abs(bins[1] - bins[2]).sum() / total)
    sizes = dict(zip(sides, map(int, counts.flat), strict=True))
    return Scores(metrics, parts, float(nats / total), blind, ece, calibration, sizes)


def _sum_errors(task: Task, outputs: Array, targets: Array) -> list[Array]:
    wide = targets.astype(np.float64)
    misses = task.rows(outputs) - wide
    return [np.array(len(wide)), *(x.sum(0) for x in (wide, wide**2, misses, misses**2))]


def _regression(
    task: Task, count: Array, sums: Array, squares: Array, drift: Array, misses: Array
) -> Scores:
    mse, power = misses / count, squares / count
    # A constant output has no variance to explain, so its size is the yardstick.
    variance = power - (sums / count) ** 2
    variance = np.where(variance > 1e-14 * power, variance, np.where(power > 0, power, 1))
    names, unexplained = task.named(len(mse)), mse / variance

    def by_name(values: Array) -> dict[str, float]:
        return dict(zip(names, values.tolist(), strict=True))

    parts = {
        name: Part(100 * share, int(count), "output")
        for name, share in by_name(unexplained).items()
    }
    error = float(100 * unexplained.mean())
    nll = float(np.mean(np.log(2 * np.pi * np.e * np.maximum(mse, 1e-14 * variance))) / 2)
    metrics = Metrics(error, rmse=by_name(np.sqrt(mse)), r2=by_name(1 - unexplained))
    # The constant is allowed the model's own offset, which a quantile has on purpose.
    return Scores(metrics, parts, nll, float(100 + 100 * np.mean((drift / count) ** 2 / variance)))

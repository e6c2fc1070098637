"""How good outputs are by their targets, for the records of a job."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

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
class Scores:
    metrics: Metrics
    nll: float  # nats for each answer; for regression, a Gaussian's with the residuals' variance
    blind_error: float  # that of the best constant answer
    at_chance: bool  # a constant answer is as good
    ece: float = 0.0  # the mean gap between confidence and accuracy, from 0 to 1
    calibration: list[dict[str, float]] = field(default_factory=list)  # the bins with examples

    @property
    def error(self) -> float:
        return self.metrics.error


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
    total, present = counts.sum(), counts > 0
    recalls = 100 * hits / counts.clip(1)
    named = (recalls[0], present[0]) if task.has_classes else (recalls[:, 1], present[:, 1])
    rows = zip(task.named(len(named[0])), *(each.tolist() for each in named), strict=True)
    metrics = Metrics(
        float(100 * (total - hits.sum()) / total),
        balanced := float(100 - recalls[present].mean()),
        {name: recall for name, recall, occurs in rows if occurs},
    )
    calibration = [
        {"confidence": sure / count, "accuracy": right / count, "count": int(count)}
        for count, sure, right in bins.T.tolist()
        if count
    ]
    blind = float(100 * (total - counts.max(1).sum()) / total)
    ece = float(np.abs(bins[1] - bins[2]).sum() / total)
    # A detector of a rare class may make more errors than a constant, and yet be far from chance.
    chance = 1 / (present.sum() if task.has_classes else 2)
    margin = 2 * (chance * (1 - chance) / counts[present]).sum() ** 0.5 / present.sum()
    at_chance = metrics.error >= blind - 1e-9 and 0 < 1 - chance <= balanced / 100 + margin
    return Scores(metrics, float(nats / total), blind, bool(at_chance), ece, calibration)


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

    error = float(100 * unexplained.mean())
    nll = float(np.mean(np.log(2 * np.pi * np.e * np.maximum(mse, 1e-14 * variance))) / 2)
    metrics = Metrics(error, rmse=by_name(np.sqrt(mse)), r2=by_name(1 - unexplained))
    # The constant is allowed the model's own offset, which a quantile has on purpose.
    blind = float(100 + 100 * np.mean((drift / count) ** 2 / variance))
    return Scores(metrics, nll, blind, error >= blind - 1e-9)

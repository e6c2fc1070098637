"""Splitting each output of a model into its parts: classes, labels or quantities."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bcdl.errors import require
from bcdl.tasks.task import Outputs, Task

Array = NDArray[Any]

FEWEST_ANSWERS = 8  # that say anything about a class or a quantity
ASSUMED_NOISE = 0.05  # of a quantity's variance stands in for its residuals, if it has no targets
_UNLIKE = 100  # variances this far apart are in units of their own


class Moments:
    """Of each column, over batches of rows."""

    def __init__(self) -> None:
        self.count = 0
        self._sums: Any = 0.0

    def add(self, rows: Array) -> None:
        wide = rows.astype(np.float64)
        self.count += len(wide)
        self._sums = self._sums + np.stack([x.sum(0) for x in (wide != 0, wide, wide * wide)])

    @property
    def power(self) -> Array:
        return self._sums[2] / self.count

    @property
    def variances(self) -> Array:
        """The scale of each column. One that is constant, or nearly always zero, has shown none,
        and goes by its size or by the typical column's."""
        active, mean = self._sums[0], self._sums[1] / self.count
        variances = self.power - mean**2
        shown = (variances > 1e-12 * self.power) & (active >= min(FEWEST_ANSWERS, self.count / 2))
        typical = np.median(variances[shown]) if shown.any() else self.power.mean() or 1.0
        return np.where(shown, variances, np.maximum(self.power, typical))


@dataclass(frozen=True, eq=False)
class Output:
    """One tensor that a model gives."""

    task: Task
    axis: int | None  # of its parts; None if it has none of a fixed length
    variances: Array  # of each quantity
    noise: Array  # a quantity is known up to this variance, which turns its misses into nats
    guessed: bool = False  # nobody said that it holds quantities, and it may be a row of logits
    embeds: bool = False  # its quantities are those of each row, scaled to length 1

    @property
    def classes(self) -> Task | None:
        """The task by which it has classes that must not be lost."""
        return Task() if self.guessed else None if self.task.kind == "regression" else self.task

    def rows(self, tensor: Outputs) -> Outputs:
        """A row of parts for each position of each example."""
        rows = _rows(tensor, self.axis)
        return rows / ((rows * rows).sum(1)[:, None] + 1e-30) ** 0.5 if self.embeds else rows

    def target_rows(self, targets: Outputs, tensor: Outputs) -> Outputs:
        if self.task.has_classes:
            return self.task.target_rows(targets, tensor)
        return self.rows(targets.reshape(tensor.shape))


def outputs_of(
    task: Task | None, batches: Iterable[Sequence[Array]], guessed: bool = False
) -> list[Output]:
    """From some batches of them. The first has the task, and the others are quantities."""
    task = task or Task("regression")
    found: list[_Axes | _Directions] = []
    for tensors in batches:
        tasks = task, *(Task("regression", last_axis=x.ndim == 3) for x in tensors[1:])
        found = found or [
            (_Directions if each.kind == "embedding" else _Axes)(each, tensor)
            for each, tensor in zip(tasks, tensors, strict=True)
        ]
        for axes, tensor in zip(found, tensors, strict=True):
            axes.add(tensor)
    first, *others = (axes.output() for axes in found)
    is_vector = len(found[0].shape) == 2 and len(first.variances) > 1
    return [replace(first, guessed=guessed and is_vector), *others]


class _Axes:
    """Finds the axis along which an output's quantities lie, such as a detector's boxes beside
    its scores: the task's own, unless the scales along another are far more unlike."""

    def __init__(self, task: Task, first: Array) -> None:
        self.task, self.shape = task, first.shape
        self.usual = None if first.ndim < 2 else first.ndim - 1 if task.last_axis else 1
        axes = [None, *range(1, first.ndim)] if task.kind == "regression" else []
        self.moments = {axis: Moments() for axis in axes}

    def add(self, tensor: Array) -> None:
        for axis in list(self.moments):
            if axis is None or tensor.shape[axis] == self.shape[axis]:
                self.moments[axis].add(_rows(tensor, axis))
            else:
                del self.moments[axis]

    def output(self) -> Output:
        if not self.moments:
            axis = None if self.task.kind == "binary" else self.usual
            return Output(self.task, axis, np.ones(1), np.ones(1))
        scales = {axis: moments.variances for axis, moments in self.moments.items()}

        def unlikeness(axis: int | None) -> float:
            return scales[axis].max() / scales[axis].min() * (_UNLIKE if axis == self.usual else 1)

        axis = max(scales, key=unlikeness)
        task = self.task if axis == self.usual else replace(self.task, names=())
        if len(self.shape) > 2 and axis in (1, len(self.shape) - 1):
            task = replace(task, last_axis=axis != 1)
        return Output(task, axis, scales[axis], ASSUMED_NOISE * scales[axis])


class _Directions:
    """An embedding's entries share one scale, as a cosine counts them all alike."""

    def __init__(self, task: Task, first: Array) -> None:
        self.shape, self.moments, one = first.shape, Moments(), np.ones(1)
        axis = first.ndim - 1 if task.last_axis else 1
        require(
            first.ndim > 1 and first.shape[axis] > 1,
            "task=embedding needs a vector for each example, and the model gives one number.",
        )
        self.unscaled = Output(replace(task, kind="regression"), axis, one, one, embeds=True)

    def add(self, tensor: Array) -> None:
        self.moments.add(self.unscaled.rows(tensor))

    def output(self) -> Output:
        variances = np.full_like(self.moments.power, self.moments.variances.mean())
        return replace(self.unscaled, variances=variances, noise=ASSUMED_NOISE * variances)


def _rows(tensor: Outputs, axis: int | None) -> Outputs:
    if axis is None:
        return tensor.reshape(-1, 1)
    before, width, after = prod(tensor.shape[:axis]), tensor.shape[axis], tensor.shape[axis + 1 :]
    return tensor.reshape(before, width, prod(after)).swapaxes(1, 2).reshape(-1, width)

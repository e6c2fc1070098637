"""From labels as people store them to a task and its targets."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from bcdl.data.wording import listed
from bcdl.errors import BcdlError, require
from bcdl.tasks import Kind
from bcdl.tasks.task import Task

Labels = Mapping[str, np.ndarray]  # for each split, numbers or text of shape (examples, columns)
Place = Callable[[str, int], str]  # where the user finds a row of a split

FEW_CLASSES = 20  # up to this many whole numbers are classes, if they repeat
_LEAST_EXAMPLES = 5  # of each of many classes with arbitrary numbers
_LONE_SHARE = 0.25  # a quantity has at least this share of values that occur only once


class Targets(NamedTuple):
    values: Mapping[str, np.ndarray]  # for each split: class numbers, or rows of floats or of none
    task: Task
    outputs: int
    notes: tuple[str, ...] = ()

    @property
    def strata(self) -> np.ndarray:
        """For each training example, a number for the kind that every split should share in."""
        y = self.values["train"]
        if not y.size:
            return np.zeros(len(y), int)
        if self.task.has_classes:
            return y
        if self.task.kind == "multilabel":  # its rarest label
            return np.where(y.any(1), (y / y.sum(0).clip(1)).argmax(1), y.shape[1])
        bands = min(10, len(y) // 10)  # deciles, if each gets ten examples
        return y[:, 0].argsort(kind="stable").argsort() * bands // len(y)


def read_targets(
    labels: Labels, kind: Kind | None, place: Place, columns: tuple[str, ...] = ()
) -> Targets:
    """`kind` is inferred if it is None. `columns` are the names of a table's targets."""
    name, train = ", ".join(columns) or "y_train", labels["train"]
    text = any(y.dtype.kind in "OU" for y in labels.values())
    if text:
        require(
            train.shape[1] == 1 and kind in (None, "classification", "binary"),
            f"{name} holds text, which can only name one class for each example. Regression "
            "needs numbers, and multilabel a column of 0 and 1 for each label.",
        )
    else:
        _check(labels, np.isfinite, place, "Fill such targets in, or drop those examples.")
    notes: tuple[str, ...] = ()
    if kind is None:
        kind, notes = ("classification", ()) if text else _inferred(labels, name, bool(columns))
    if kind in ("regression", "multilabel"):
        return _quantities(labels, Task(kind, columns), place, notes)
    if train.shape[1] > 1:
        require(
            all(map(_one_hot, labels.values())),
            f"{name} has {train.shape[1]} columns but is not one-hot, so it gives no one class for "
            "each example. Use task=multilabel for labels of 0 and 1, or task=regression.",
        )
        classes = np.array(columns or range(train.shape[1]))
        labels = {split: classes[y.argmax(1)] for split, y in labels.items()}
    elif not text:
        remedy = "Classes are whole numbers or text. For a quantity, use task=regression."
        _check(labels, _whole, place, remedy)
        labels = {split: y.astype(np.int64) for split, y in labels.items()}
    targets = _numbered({split: y.ravel() for split, y in labels.items()})
    if kind == "classification":
        return targets._replace(notes=notes)
    require(
        targets.outputs == 2,
        f"task=binary needs two classes, and {name} has {targets.outputs}. "
        "Use task=classification.",
    )
    return Targets(targets.values, Task(kind, targets.task.names), 1)


def _numbered(labels: Mapping[str, np.ndarray]) -> Targets:
    """Numbers the classes of the "train" split in sorted order, as torchvision does."""
    names = tuple(map(str, np.unique(labels["train"])))
    require(len(names) > 1, f"Every training example has the class {names[0]!r}. Give two or more.")
    numbers = {name: number for number, name in enumerate(names)}
    targets = {}
    for split, values in labels.items():
        present, positions = np.unique(values, return_inverse=True)
        unknown = [str(value) for value in present if str(value) not in numbers]
        require(
            not unknown,
            f"The {split} data has classes that the training data lacks: {listed(unknown)}. "
            "Correct their names, add training examples of them, or remove them. "
            f"Training has: {listed(names, 10)}.",
        )
        targets[split] = np.array([numbers[str(value)] for value in present])[positions]
    plain = all(name == str(number) for name, number in numbers.items())
    return Targets(targets, Task(names=() if plain else names), len(names))


def _inferred(labels: Labels, name: str, table: bool) -> tuple[Kind, tuple[str, ...]]:
    """The task that numbers stand for, with a note if another is conceivable."""
    y = labels["train"]
    several = y.shape[1] > 1
    if several and np.isin(y, (0, 1)).all():
        return "classification" if all(map(_one_hot, labels.values())) else "multilabel", ()
    if not _whole(y).all():
        require(
            not (several and y.min() >= 0 and np.allclose(y.sum(1), 1, atol=1e-3)),
            f"Each row of {name} sums to 1. If these are soft labels, give each example its "
            "likeliest class. If they are quantities, add task=regression.",
        )
        return "regression", ()
    values, counts = np.unique(y, return_counts=True)
    found = f"{name} holds {len(values):,} different whole numbers in {len(y):,} examples"
    numbered = values[0] in (0, 1) and int(values[-1]) - int(values[0]) == len(values) - 1
    if len(values) <= FEW_CLASSES:
        classes = numbered or len(values) <= 2 or len(y) >= 2 * len(values)
    elif table:  # where ages and counts are far more usual than numbered classes
        classes = False
    else:
        classes = bool(np.median(counts) > 1 if numbered else counts.min() >= _LEAST_EXAMPLES)
    if classes and not several:
        plain = len(values) <= 2 or (numbered and not table)
        note = f"{found}, taken as classes. If they are a quantity, add task=regression."
        return "classification", () if plain else (note,)
    if len(values) > FEW_CLASSES and np.mean(counts == 1) >= _LONE_SHARE and not numbered:
        note = f"{found}, taken as a quantity. If they are classes, add task=classification."
        return "regression", (note,)
    other = "give one column of them" if several else "add task=classification"
    raise BcdlError(f"{found}. If they are quantities, add task=regression. If classes, {other}.")


def _quantities(labels: Labels, task: Task, place: Place, notes: tuple[str, ...]) -> Targets:
    if task.kind == "multilabel":
        _check(labels, lambda y: np.isin(y, (0, 1)), place, "task=multilabel takes only 0 and 1.")
    largest = np.finfo(np.float32).max
    _check(labels, lambda y: np.abs(y) <= largest, place, "That is too large for float32.")
    values = {split: y.astype(np.float32) for split, y in labels.items()}
    train = values["train"]
    names = task.names or [f"column {index} of y_train" for index in range(train.shape[1])]
    constant = [name for name, y in zip(names, train.T, strict=True) if y.min() == y.max()]
    if constant:
        fault = f"In float32, every training example has the same value for {listed(constant)}"
        require(
            task.kind == "multilabel" and len(constant) < len(names),
            f"{fault}, so there is nothing to learn. Leave it out, or subtract any large offset.",
        )
        notes = (*notes, f"{fault}, which therefore cannot be learned.")
    return Targets(values, task, train.shape[1], notes)


def _check(
    labels: Labels, valid: Callable[[np.ndarray], np.ndarray], place: Place, remedy: str
) -> None:
    for split, y in labels.items():
        for row, column in np.argwhere(~valid(y))[:1]:
            raise BcdlError(f"The target at {place(split, row)} is {y[row, column]}. {remedy}")


def _whole(y: np.ndarray) -> np.ndarray:
    return y == np.rint(y) if y.dtype.kind == "f" else np.ones(y.shape, bool)


def _one_hot(y: np.ndarray) -> bool:
    return bool(np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all())

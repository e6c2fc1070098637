"""Class weights, from the ways in which users give them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bcdl.errors import BcdlError, printable, require, suggest
from bcdl.tasks.task import Task

# "auto" leaves classes alone until one is this much rarer than another, and then takes this power
# of the balanced weights. Higher ones let a handful of examples outweigh thousands.
_RARE, _MILD = 10, 0.25


def class_weights(
    given: Any, task: Task, outputs: int, targets: NDArray[Any]
) -> NDArray[Any] | None:
    """One for each class, or for multilabel a row for no and a row for yes. They average 1 over
    `targets`. `given` is "auto", "balanced", a list in the classes' order or a mapping by name."""
    if given is None or (task.kind == "regression" and isinstance(given, str) and given == "auto"):
        return None
    require(task.kind != "regression", "Regression has no classes. Leave class_weights out.")
    names = task.named(outputs)
    if task.has_classes:
        known = targets[targets >= 0].astype(np.int64)
        counts = np.bincount(known, minlength=len(names)).astype(float)
    else:
        yes = task.rows(targets).sum(0, dtype=float)
        counts = np.stack([len(task.rows(targets)) - yes, yes])
    if isinstance(given, str):
        require(given in ("auto", "balanced"), f"class_weights={given} is not auto or balanced.")
        rarity = np.where(counts > 0, counts.max(0) / counts.clip(1), 1)
        if given == "auto" and rarity.max() < _RARE:
            return None
        weights = rarity ** (_MILD if given == "auto" else 1)
    else:
        weights = _listed(given, names)
        weights = weights if task.has_classes else np.stack([np.ones_like(weights), weights])
    return (weights * counts.sum(0) / (weights * counts).sum(0)).astype(np.float32)


def _listed(given: Mapping[Any, float] | Sequence[float], names: Sequence[str]) -> NDArray[Any]:
    if isinstance(given, Mapping):
        by_name = {str(name): weight for name, weight in given.items()}
        for name in by_name:
            remedy = printable(suggest(name, names))
            require(name in names, f"class_weights names {name!r}, which is no class. {remedy}")
        given = [by_name.get(name, 1) for name in names]
    wanted = f"class_weights must be {len(names)} numbers above 0, not {given}."
    try:
        weights = np.array([float(weight) for weight in given])
    except (TypeError, ValueError) as error:
        raise BcdlError(wanted) from error
    require(len(weights) == len(names) and ((weights > 0) & np.isfinite(weights)).all(), wanted)
    return weights

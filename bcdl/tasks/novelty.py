"""Whether a model's uncertainty tells unfamiliar inputs from familiar ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bcdl.tasks.task import Task


@dataclass(frozen=True)
class Novelty:
    """Entropies are means, in nats. `auroc` is the chance that an unfamiliar example has a higher
    one than a test example."""

    examples: int
    entropy: float
    test_entropy: float
    auroc: float

    @classmethod
    def of(cls, unfamiliar: NDArray[Any], test: NDArray[Any]) -> "Novelty":
        test = np.sort(test)
        lower = np.searchsorted(test, unfamiliar, "left") + np.searchsorted(
            test, unfamiliar, "right"
        )
        auroc = lower.mean() / 2 / len(test)  # a tie counts half
        return cls(len(unfamiliar), float(unfamiliar.mean()), float(test.mean()), float(auroc))


def entropies(task: Task, outputs: NDArray[Any]) -> NDArray[Any]:
    """Of each example's predicted distribution, summed over its labels."""
    logs = task.log_chances(outputs.astype(np.float64))
    return -(np.exp(logs) * np.nan_to_num(logs)).reshape(len(outputs), -1).sum(1)

"""The last check of a file against the model that it came from."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import log, sqrt
from typing import Literal

from bcdl.tasks.scores import Part

_FEWEST_ANSWERS = 8  # that say anything about a class
_CHANCE_FLIPS = 0.05  # the share of answers that any rounding may turn, one way or the other


def losses_by_part(before: Mapping[str, Part], after: Mapping[str, Part]) -> dict[str, float]:
    """The points that each class or output loses, less what chance explains: with few examples
    of many classes, one of them always looks worse."""
    losses = {}
    for name, old in before.items():
        flips = 1 + sqrt(2 * log(len(before)) * _CHANCE_FLIPS * old.count)
        if old.kind == "output":
            losses[name] = after[name].error - old.error
        elif old.count >= _FEWEST_ANSWERS:
            losses[name] = after[name].error - old.error - 100 * flips / old.count
    return losses


@dataclass(frozen=True)
class Worst:
    """The class or output that lost most. Errors are in percent."""

    name: str
    kind: Literal["class", "output"]
    model_error: float
    file_error: float

    def __str__(self) -> str:
        before, after = 100 - self.model_error, 100 - self.file_error
        if self.kind == "class":
            return f"class {self.name!r}, recall {before:.1f}% to {after:.1f}%"
        return f"output {self.name!r}, R² {before / 100:.3f} to {after / 100:.3f}"


@dataclass(frozen=True)
class Check:
    """The verdict is `close`; `worse`, if the file is much worse overall or for one class or
    output; `chance`, if the model itself is no better than a constant; or `unchecked`."""

    verdict: Literal["close", "worse", "chance", "unchecked"]
    examples: int = 0
    labelled: bool = False  # otherwise the model's own answers count as right
    model_error: float | None = None
    file_error: float | None = None
    worst: Worst | None = None

    def __str__(self) -> str:
        if self.verdict == "unchecked":
            return "Unchecked: there was no data to compare the file with its model on."
        if self.labelled:
            change = f"error {self.model_error:.2f}% to {self.file_error:.2f}%"
        else:
            change = f"{self.file_error:.2f}% error, taking the model's answers as right"
        worst = f" Worst: {self.worst}." if self.worst else ""
        return f"From model to file, on {self.examples:,} held-out examples: {change}.{worst}"

"""The last check of a file against the model that it came from."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import log, sqrt
from typing import Literal

from bcdl.tasks.scores import Part

FEWEST_ANSWERS = 8  # that say anything about a class
_CHANCE_FLIPS = 0.05  # the share of answers that any rounding may turn, one way or the other


def losses_by_part(before: Mapping[str, Part], after: Mapping[str, Part]) -> dict[str, float]:
    """The points that each class or output loses, less what chance explains: with few examples
    of many classes, one of them always looks worse."""
    losses = {}
    for name, old in before.items():
        flips = 1 + sqrt(2 * log(len(before)) * _CHANCE_FLIPS * old.count)
        if old.kind == "output":
            losses[name] = after[name].error - old.error
        elif old.count >= FEWEST_ANSWERS:
            losses[name] = after[name].error - old.error - 100 * flips / old.count
    return losses


@dataclass(frozen=True)
class Worst:
    """The class or output that lost most. Errors are in percent."""

    name: str
    kind: Literal["class", "output"]
    model_error: float
    file_error: float
    witnessed: bool = False  # training examples are counted too

    def __str__(self) -> str:
        before, after = 100 - self.model_error, 100 - self.file_error
        source = ", counting training examples" if self.witnessed else ""
        if self.kind == "class":
            return f"class {self.name!r}, recall {before:.1f}% to {after:.1f}%{source}"
        return f"output {self.name!r}, R² {before / 100:.3f} to {after / 100:.3f}{source}"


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
    rare_count: int = 0  # classes with too few held-out examples to be checked
    rare: tuple[str, ...] = ()  # the first few of them

    def __str__(self) -> str:
        if self.verdict == "unchecked":
            amount = "too little" if self.examples else "no"
            return f"Unchecked: there was {amount} data to compare the file with its model on."
        if self.labelled:
            change = f"error {self.model_error:.2f}% to {self.file_error:.2f}%"
        else:
            change = f"{self.file_error:.2f}% error, taking the model's answers as right"
        worst = f" Worst: {self.worst}." if self.worst else ""
        examples = f"{self.examples:,} held-out example{'s' * (self.examples != 1)}"
        return f"From model to file, on {examples}: {change}.{worst}{self._of_rare}"

    @property
    def _of_rare(self) -> str:
        if not self.rare_count:
            return ""
        more = self.rare_count - len(self.rare)
        names = ", ".join(map(repr, self.rare)) + f" and {more:,} more" * (more > 0)
        classes = "classes" if self.rare_count > 1 else "class"
        return f" Too few held-out examples (under {FEWEST_ANSWERS}) to check {classes} {names}."

"""The check of all that ships: a file against its model, and an export against its file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf, isnan
from typing import Literal

import numpy as np

from bcdl.tasks.comparison import Comparison, Tally
from bcdl.tasks.outputs import FEWEST_ANSWERS, Array, outputs_of
from bcdl.tasks.task import Task

Verdict = Literal["close", "worse", "chance", "unchecked"]
Measure = Literal["error", "answers", "variance", "metric", "cosine", "tokens"]

# What a file can have been checked on. The file stores a position in this list.
VALIDATION, GIVEN, CALIBRATION = DATA = (
    "validation examples",
    "examples that the model may have been trained on",
    "inputs held out of calibration",
)

_WORSE = 5  # times the tolerance
_NAMED = 5  # of the classes that could not be checked
_ROUND_OFF = 1e-3  # of a quantity's size, or of a thousandth of the largest one's


@dataclass(frozen=True)
class Tolerance:
    """The rise that is allowed in each measure. Choices stay within all of it, and five times the
    `judged` part is the verdict `worse`. The `steering` measures move smoothly, so that luck on a
    few examples cannot choose."""

    judged: Mapping[str, float]
    steering: Mapping[str, float]

    def used(self, rises: Mapping[str, float]) -> float:
        """The largest share that is taken of any allowance."""
        return _share(rises, {**self.judged, **self.steering})

    def is_worse(self, rises: Mapping[str, float]) -> bool:
        return _share(rises, self.judged) > _WORSE


def _share(rises: Mapping[str, float], allowed: Mapping[str, float]) -> float:
    shares = (rises[name] / max(most, 1e-30) for name, most in allowed.items())
    return max((inf if isnan(share) else share for share in shares), default=0.0)


# An export may miss a quantity by 15% of its spread; activations of 8 bits cost a tenth of that.
_FOR_EXPORTS = Tolerance({"drift": 0.45, "output": 0.45, "class": 2}, {})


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
    """A file against its model, or an export against its file. `str(check)` says it in words.

    A file that is loaded has the verdict, the data, the measure and its two figures.

    Attributes:
        verdict: `close`; `worse`, overall or for one class or output; `chance`, if the model itself
            is no better than a constant; or `unchecked`.
        examples: The number that were compared.
        labelled: Whether errors go by targets. Otherwise the model's own answers count as right.
        model_error: In percent: of the answers, or of a quantity's variance.
        file_error: The same for the file.
        worst: The class or output that lost most.
        rare_count: The classes with too few examples to be checked.
        rare: The first few of them.
        data: What the examples were.
        measure: `error` by the targets, changed `answers`, missed `variance`, your own `metric`,
            1 less the mean `cosine` of embeddings, or the changed `tokens` of a generating model.
        metrics: Your own metric, for the model and for the file.
        divergence: Of the file's outputs from the model's, in nats.
        neighbours: Of each embedding's nearest neighbours, the percent that the file keeps.
        what: What was checked.
        against: What it was compared with.
    """

    verdict: Verdict
    examples: int = 0
    labelled: bool = False
    model_error: float | None = None
    file_error: float | None = None
    worst: Worst | None = None
    rare_count: int = 0
    rare: tuple[str, ...] = ()
    data: str = VALIDATION
    measure: Measure = "error"
    metrics: tuple[float, float] | None = None
    divergence: float | None = None
    neighbours: float | None = None
    what: str = "file"
    against: str = "model"

    @classmethod
    def of(
        cls, found: Comparison, examples: int, worse: bool, data: str, tokens: bool = False
    ) -> "Check":
        """`tokens` says that the answers are those of a model that generates."""
        parts, losses = found.parts, found.losses
        # A loss beyond chance comes first. Among the rest, the largest is shown.
        name = max(
            losses or parts,
            key=lambda name: (max(losses.get(name, 0), 0), parts[name].after - parts[name].before),
            default=None,
        )
        worst = None
        if name is not None:
            kind, count, before, after = parts[name]
            worst = Worst(name, kind, before, after, count > found.counts.get(name, count))
        counts = found.counts.items() if found.labelled else ()
        rare = [name for name, count in counts if count < FEWEST_ANSWERS]
        answers = max(
            [examples, tokens * found.answers, *(part.answers for part in parts.values())]
        )
        measure: Measure = "variance" if found.neighbours is None else "cosine"
        if found.counts:
            measure = "tokens" if tokens else "answers"
        return cls(
            "worse" if worse else "close" if answers >= FEWEST_ANSWERS else "unchecked",
            examples,
            found.labelled,
            *found.errors,
            worst,
            len(rare),
            tuple(rare[:_NAMED]),
            data,
            "error" if found.labelled else measure,
            divergence=found.divergence,
            neighbours=found.neighbours,
        )

    def __str__(self) -> str:
        what, against = self.what, self.against
        if self.verdict == "unchecked":
            amount = "too little" if self.examples else "no"
            return (
                f"Unchecked: there was {amount} data to compare the {what} with its {against} on."
            )
        opening = {
            "close": f"The {what} is close to its {against}",
            "worse": f"The {what} is much worse than its {against}",
            "chance": f"The {against} itself is no better than a constant answer",
        }[self.verdict]
        count = f"{self.examples:,} " if self.examples and not self.data[0].isdigit() else ""
        lost = self.worst and self.worst.file_error - self.worst.model_error >= 0.05
        lost = lost and (self.measure != "tokens" or self.verdict == "worse")
        worst = f" Worst: {self.worst}." if lost else ""
        return f"{opening}, on {count}{self.data}: {self._change}.{worst}{self._of_rare}"

    @property
    def _change(self) -> str:
        if self.metrics:
            return "your metric goes from {:.3g} to {:.3g}".format(*self.metrics)
        if self.labelled:
            return f"error {self.model_error:.2f}% to {self.file_error:.2f}%"
        if self.measure == "variance":
            return f"the outputs miss by {self.file_error:.3g}% of their variance"
        if self.measure == "cosine":
            return (
                f"the mean cosine is {1 - (self.file_error or 0) / 100:.4f}, and "
                f"{self.neighbours:.1f}% of the nearest neighbours are kept"
            )
        nats = (
            "" if self.divergence is None else f", at a divergence of {self.divergence:z.3f} nats"
        )
        if self.measure == "tokens":
            return f"the likeliest next token changes in {self.file_error:.2f}% of places{nats}"
        return f"{self.file_error:.2f}% of the answers change{nats}"

    @property
    def _of_rare(self) -> str:
        if not self.rare_count:
            return ""
        more = self.rare_count - len(self.rare)
        names = ", ".join(map(repr, self.rare)) + f" and {more:,} more" * (more > 0)
        classes = "classes" if self.rare_count > 1 else "class"
        return f" Too few examples (under {FEWEST_ANSWERS}) to check {classes} {names}."


def compare(
    task: Task | None,
    expected: Sequence[Array],
    found: Sequence[Array],
    *,
    what: str,
    against: str = "file",
    data: str = "inputs",
    exact: bool = False,
) -> Check:
    """An export's outputs against its file's. An `exact` one may differ by round-off alone."""
    outputs = outputs_of(None if exact else task, [expected], guessed=task is None)
    tally = Tally(outputs)
    tally.add(expected, found)
    comparison = tally.comparison()
    worse = _FOR_EXPORTS.is_worse(comparison.rises)
    if exact:
        pairs = zip(outputs, expected, found, strict=True)
        worse = not all(_agree(output.rows(a), output.rows(b)) for output, a, b in pairs)
    check = Check.of(comparison, len(expected[0]), worse, data)
    if exact and not worse:
        check = replace(check, verdict="close", worst=None)
    return replace(check, what=what, against=against)


def _agree(expected: Array, found: Array) -> bool:
    sizes = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(0, initial=0)
    allowed = _ROUND_OFF * np.maximum(sizes, _ROUND_OFF * max(sizes.max(), 1))
    with np.errstate(invalid="ignore"):
        same = (np.abs(found - expected) <= allowed) | (found == expected)
    return bool((same | (np.isnan(found) & np.isnan(expected))).all())

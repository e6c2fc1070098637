"""How far one model's outputs are from another's: overall, and for each part of each output."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf, log, sqrt
from typing import Literal, NamedTuple

import numpy as np

from bcdl.errors import require
from bcdl.tasks.outputs import FEWEST_ANSWERS, Array, Moments, Output
from bcdl.tasks.task import IGNORED, Task

_CHANCE_FLIPS = 0.05  # the share of answers that any rounding may turn, one way or the other
_CACHED_NUMBERS = 1 << 20
_MOST_INFORMATION = 2  # nats; the many more of a language model would excuse too large a loss
_NEIGHBOURS, _CANDIDATES = 10, 2048  # of each embedding, and those that they are sought among


class Part(NamedTuple):
    """One class, one side of a label, or one quantity. Errors are in percent, of a class's
    answers or of a quantity's variance."""

    kind: Literal["class", "output"]
    answers: int  # that it is measured on
    before: float
    after: float


@dataclass(frozen=True)
class Comparison:
    """All but `divergence` and `parts` are of the first output. Where there are no targets, the
    reference's own answers stand in for them."""

    labelled: bool
    errors: tuple[float, float]  # before and after, in percent
    balanced_errors: tuple[float, float]
    divergence: float  # the mean KL from the reference, in nats, summed over the outputs
    drift: float  # the first output's, in percent of what a constant answer would have
    parts: dict[str, Part]
    counts: dict[str, int]  # the targets of each class, even an absent one
    neighbours: float | None = None  # of embeddings, the percent of the nearest that are kept
    answers: int = 0  # one for each token of a text

    @property
    def losses(self) -> dict[str, float]:
        """The points that each part loses, less what chance explains: with few examples of many
        classes, one of them always looks worse."""
        losses = {}
        for name, (kind, count, before, after) in self.parts.items():
            flips = 1 + sqrt(2 * log(len(self.parts)) * _CHANCE_FLIPS * count)
            if kind == "output" or count >= FEWEST_ANSWERS:
                loss = after - before - (100 * flips / count if kind == "class" else 0)
                losses[name] = inf if np.isnan(loss) else loss
        return losses

    @property
    def rises(self) -> dict[str, float]:
        """By the names of the measures that a `Tolerance` limits."""
        rises = {"class": 0.0, "output": 0.0}
        for name, loss in self.losses.items():
            rises[self.parts[name].kind] = max(rises[self.parts[name].kind], loss)
        for name, (before, after) in (
            ("error", self.errors),
            ("balanced_error", self.balanced_errors),
        ):
            rises[name] = round(after - before, 9)
        rises["neighbours"] = 0 if self.neighbours is None else 100 - self.neighbours
        return rises | {"drift": self.drift, "divergence": self.divergence}


class Tally:
    """Keeps only sums, so outputs may be of any size."""

    def __init__(self, outputs: Sequence[Output]) -> None:
        self.labelled = False
        self._sums = [
            (_Embeddings if output.embeds else _Quantities)(output)
            if output.task.kind == "regression"
            else _Answers(output)
            for output in outputs
        ]
        self._guess = _Answers(replace(outputs[0], task=Task())) if outputs[0].guessed else None

    def add(
        self, expected: Sequence[Array], found: Sequence[Array], targets: Array | None = None
    ) -> None:
        shapes = [[x.shape for x in each] for each in (expected, found)]
        require(
            shapes[0] == shapes[1],
            f"The size of the model's outputs depends on its weights: rounding changed {shapes[0]} "
            f"to {shapes[1]}, so the two cannot be compared. Compress the module that gives the "
            "raw outputs, before any threshold, suppression or decoding.",
        )
        self.labelled = targets is not None
        with np.errstate(all="ignore"):  # a file that overflows gets an infinite loss
            for sums, theirs, ours in zip(self._sums, expected, found, strict=True):
                sums.add(theirs, ours, targets if sums is self._sums[0] else None)
            if self._guess:
                self._guess.add(expected[0], found[0], None)

    def comparison(self) -> Comparison:
        with np.errstate(all="ignore"):
            first, *others = (sums.comparison() for sums in self._sums)
            guess = self._guess.comparison().parts if self._guess else {}
        parts = first.parts | {f"{name}, if these are logits": x for name, x in guess.items()}
        for number, other in enumerate(others, 2):
            parts |= {f"{name} of tensor {number}": part for name, part in other.parts.items()}
        divergence = sum(each.divergence for each in (first, *others))
        return replace(first, labelled=self.labelled, divergence=divergence, parts=parts)


class _Quantities:
    def __init__(self, output: Output) -> None:
        self.output = output
        self.theirs, self.targets, self.moved, self.before, self.after = (
            Moments() for _ in range(5)
        )

    def add(self, expected: Array, found: Array, targets: Array | None) -> None:
        theirs, ours = self.output.rows(expected), self.output.rows(found)
        right = theirs if targets is None else self.output.target_rows(targets, expected)
        self.theirs.add(theirs)
        self.targets.add(right)
        self.moved.add(ours - theirs)
        self.before.add(theirs - right)
        self.after.add(ours - right)

    def comparison(self) -> Comparison:
        before, after = (100 * x.power / self.targets.variances for x in (self.before, self.after))
        named = zip(
            self.output.task.named(len(after)), before.tolist(), after.tolist(), strict=True
        )
        parts = {name: Part("output", self.targets.count, *pair) for name, *pair in named}
        errors = float(before.mean()), float(after.mean())
        divergence = float(np.mean(self.moved.power / (2 * self.output.noise)))
        drift = float(100 * np.mean(self.moved.power / self.theirs.variances))
        return Comparison(False, errors, errors, divergence, drift, parts, {})


class _Embeddings(_Quantities):
    """Its error is 1 less the mean cosine, and no entry is a part of its own."""

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self.kept = np.zeros((2, 0, len(output.variances)), np.float32)

    def add(self, expected: Array, found: Array, targets: Array | None) -> None:
        super().add(expected, found, None)
        room = _CANDIDATES - self.kept.shape[1]
        self.kept = np.hstack([self.kept, [self.output.rows(x)[:room] for x in (expected, found)]])

    def comparison(self) -> Comparison:
        moved, count = float(self.moved.power.sum()), self.kept.shape[1]
        cosines = self.kept @ self.kept.swapaxes(1, 2) - 3 * np.eye(count, dtype=np.float32)
        most = int(np.clip(count // 4, 1, _NEIGHBOURS))
        theirs, ours = np.argsort(-cosines, kind="stable")[..., :most]
        neighbours = 100 * float((theirs[:, :, None] == ours[:, None]).any(2).mean())
        # Vectors of length 1 are 2 - 2 cos apart, squared. One of zeros has no direction left.
        error = 100 * moved / 2 if self.kept[1].any() else 100.0
        drift = 100 * moved / float(self.theirs.variances.sum())
        divergence = moved / float(2 * self.output.noise.sum())
        return Comparison(False, (0, error), (0, error), divergence, drift, {}, {}, neighbours)


class _Answers:
    """A classifier is one question with many classes, and labels are many questions with two."""

    def __init__(self, output: Output) -> None:
        self.output, self.rows, self.nats, self.entropy = output, 0, 0.0, 0.0
        self.wrong = np.zeros(3)  # of all answers: their number, and the wrong before and after
        self.by_class = np.zeros((4, 1, 0))  # the same for each class, and its summed probability

    def add(self, expected: Array, found: Array, targets: Array | None) -> None:
        task, width = self.output.task, expected.shape[-1]
        count = 1 + _CACHED_NUMBERS // max(width, 1)
        if task.kind != "classification" or not task.last_axis or expected.size <= count * width:
            return self._add(expected, found, targets)
        # A vocabulary's logits go a few tokens at a time, as each step takes another copy.
        given = None if targets is None else self.output.target_rows(targets, expected)
        theirs, ours = (x.reshape(-1, 1, width) for x in (expected, found))
        for start in range(0, len(theirs), count):
            part = slice(start, start + count)
            self._add(theirs[part], ours[part], None if given is None else given[part, None])
        return None

    def _add(self, expected: Array, found: Array, targets: Array | None) -> None:
        task = self.output.task
        theirs, ours = (task.log_chances(x).clip(-1e4) for x in (expected, found))  # masks: -inf
        questions, classes = shape = (1, *theirs.shape[1:])[-2:]
        theirs, ours = theirs.reshape(-1, classes), ours.reshape(-1, classes)
        chances, said = np.exp(theirs), theirs.argmax(1)
        self.rows += len(theirs)
        self.nats += float(np.einsum("ij,ij->i", chances, theirs - ours).sum(dtype=float))
        self.entropy -= float(np.einsum("ij,ij->i", chances, theirs).sum(dtype=float))
        if targets is None:
            # An answer that the reference is torn about may change, and no class be lost by it.
            truth, known, counted = said, np.ones(len(said), bool), chances.max(1) >= 0.5
        else:
            given = self.output.target_rows(targets, expected).ravel()
            truth = (given + 0.5).astype(np.int64)  # soft labels count as the nearer
            known = counted = given != IGNORED
        wrong = np.stack([known, said != truth, ours.argmax(1) != truth])
        self.wrong += wrong[:, known].sum(1)
        place = (np.arange(len(said)) % questions * classes + truth)[counted]
        sums = [np.bincount(place, each, questions * classes) for each in wrong[:, counted]]
        sums.append(chances.reshape(-1, questions * classes).sum(0, dtype=float))
        # The classes of some outputs are the tokens of a text, and so differ in number.
        wider = max(0, classes - self.by_class.shape[2])
        self.by_class = np.pad(self.by_class, ((0, 0), (0, 0), (0, wider))) + np.zeros(
            (questions, 1)
        )
        self.by_class[..., :classes] += np.reshape(sums, (4, *shape))

    def comparison(self) -> Comparison:
        task, (*sums, chances) = self.output.task, self.by_class
        names = task.named(chances.shape[task.has_classes])
        if not task.has_classes:
            names = tuple(side for name in names for side in (f"not {name}", name))
        rows = list(zip(names, *(each.ravel().tolist() for each in sums), strict=True))
        parts = {
            name: Part("class", int(count), 100 * before / count, 100 * after / count)
            for name, count, before, after in rows
            if count
        }
        mean = chances[chances > 0] / (self.rows / len(chances))
        information = -(mean @ np.log(mean)) / len(chances) - self.entropy / self.rows
        divergence = self.nats / self.rows
        drift = 100 * divergence / np.clip(information, 1e-6, _MOST_INFORMATION)
        before, after = (100 * self.wrong[1:] / max(self.wrong[0], 1)).tolist()
        balanced = np.mean([part[2:] for part in parts.values()] or [(before, after)], 0).tolist()
        counts = {name: int(count) for name, count, *_ in rows}
        return Comparison(
            False,
            (before, after),
            tuple(balanced),
            divergence,
            float(drift),
            parts,
            counts,
            answers=self.rows,
        )

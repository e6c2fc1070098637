"""How a compressed subject compares with its model, on validation data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from bcdl.capture.calls import Inputs, as_array, unpadded
from bcdl.compression.goal import Goal, Metric, check_targets
from bcdl.compression.reference import Reference
from bcdl.compression.subject import Subject
from bcdl.compression.witnesses import witnesses
from bcdl.compression.yardstick import Yardstick
from bcdl.data.examples import Source
from bcdl.errors import BcdlError, require
from bcdl.tasks.scores import Part, Scores, score
from bcdl.tasks.task import Task

_LEAST_TRUST = 0.25
_VOUCHING = 150  # labelled examples that vouch for one `slack` of divergence
_PART_POINTS = 3  # that one class or output may lose, and twice what the whole may
# A loss this much higher counts as unharmed: a share of the model's, within these bounds in nats.
_LOSS_SHARE, _LOSS_FLOOR, _LOSS_CEILING = 0.04, 0.002, 0.02


@dataclass(frozen=True)
class Quality:
    """Where there are no targets, the model's own answers stand in for them."""

    scores: Scores
    metric: float  # what choices go by: the error in percent, unless the user said otherwise
    loss: float  # in nats
    divergence: float  # from the model's outputs, in nats
    parts: dict[str, Part]


class _Batch(NamedTuple):
    inputs: Inputs
    targets: Tensor | None
    outputs: list[Tensor]
    original: list[Tensor]  # the model's outputs
    share: float  # of the examples


class Judge:
    def __init__(
        self, model: nn.Module, task: Task, goal: Goal, val: Source, train: Source | None
    ) -> None:
        self.goal, self.val = goal, Reference(model, val)
        self.yardstick = Yardstick.of(task, goal, self.val, train or val)
        weighted = self.yardstick.losses.weights is not None
        self.metric: Metric = goal.metric or ("balanced_error" if weighted else "error")
        require(
            goal.metric != "balanced_error" or task.kind != "regression",
            "metric=balanced_error averages over classes, and this task has none. Leave it out.",
        )
        if train is not None and self.labelled and (labels := train.labels) is not None:
            outputs = self.val(val.in_order()[0][:1])[0]
            if outputs.shape[1:] == labels.shape[1:] or labels.dim() <= 2:
                check_targets(task, outputs.expand(len(labels), *outputs.shape[1:]), labels)
        answers = self._answers_an_example(task)
        chosen = train and witnesses(train, self.val, self.yardstick, answers)
        self.witnesses = None if chosen is None else Reference(model, chosen)
        self.baseline = self._quality(None)
        require(
            np.isfinite(self.baseline.metric) or not callable(self.metric),
            f"metric gives {self.baseline.metric} for the model itself, so it cannot choose.",
        )
        self._known: WeakKeyDictionary[Subject, Quality] = WeakKeyDictionary()

    def _answers_an_example(self, task: Task) -> float:
        """Tokens count, but not the pixels of an image, which are too much alike."""
        if not task.last_axis:
            return 1
        positions = self.val.examples.in_order()[0]
        inputs = self.val.examples.batch(positions)[0]
        return len(task.rows(unpadded(self.val(positions)[0], inputs))) / len(positions)

    @property
    def labelled(self) -> bool:
        return self.yardstick.labelled

    @property
    def slack(self) -> float:
        """The rise in loss, in nats, that counts as none."""
        slack = max(_LOSS_SHARE * abs(self.baseline.loss), _LOSS_FLOOR)
        return slack if self.goal.knows_loss else min(slack, _LOSS_CEILING)

    @property
    def trust(self) -> float:
        """Labels can vouch for a change in the outputs, in proportion to their number."""
        return max(len(self.val.examples) / _VOUCHING, _LEAST_TRUST) if self.labelled else 1

    def __call__(self, subject: Subject) -> Quality:
        if subject not in self._known:
            self._known[subject] = self._quality(subject)
        return self._known[subject]

    def increase(self, subject: Subject) -> float:
        """Of the metric: in percentage points, unless it is the user's own."""
        rise = round(self(subject).metric - self.baseline.metric, 9)
        return np.inf if np.isnan(rise) else rise

    def in_words(self, subject: Subject) -> str:
        """The increase, with its unit."""
        if callable(self.metric):
            return f"{self.increase(subject):z.3g} to the metric"
        error = self.metric.replace("_", " ")
        return f"{self.increase(subject):z.2f} points of {error} on validation data"

    def points(self, subject: Subject) -> float:
        """The same in percentage points, whatever the metric. A user's own has no known unit, so
        its rise counts as a tenth of its percentage."""
        if not callable(self.goal.metric):
            return self.increase(subject)
        return 10 * self.increase(subject) / max(abs(self.baseline.metric), 1e-12)

    def keeps_parts(self, subject: Subject, points: float) -> bool:
        """Whether no class or output pays for the rest. A user's own metric overrules this."""
        losses = losses_by_part(self.baseline.parts, self(subject).parts).values()
        return callable(self.goal.metric) or max(losses, default=0) <= _PART_POINTS + 2 * points

    def _quality(self, subject: Subject | None) -> Quality:
        """Without a subject, the model's own."""
        runner = subject.runner(self.val.examples.device) if subject else None

        def batches(reference: Reference) -> Iterator[_Batch]:
            examples = subject.view(reference.examples) if subject else reference.examples
            for positions in examples.in_order():
                (inputs, targets), original = examples.batch(positions), reference(positions)
                outputs = runner.outputs(inputs) if runner else original
                yield _Batch(inputs, targets, outputs, original, len(positions) / len(examples))

        quality = self._measure(batches(self.val), self.metric)
        if self.witnesses is None:
            return quality
        more = self._measure(batches(self.witnesses), "error")
        parts = more.parts | quality.parts
        for name in more.parts.keys() & quality.parts.keys():
            parts[name] = quality.parts[name].joined(more.parts[name])
        # Without labels they may be a handful of one rare class, which must not outvote the rest.
        count = len(self.witnesses.examples)
        share = 1 if self.labelled else count / (count + len(self.val.examples))
        divergence = quality.divergence + share * max(more.divergence - quality.divergence, 0)
        return Quality(quality.scores, quality.metric, quality.loss, divergence, parts)

    @torch.no_grad()
    def _measure(self, batches: Iterator[_Batch], metric: Metric) -> Quality:
        yardstick, sums, pairs = self.yardstick, [], []

        def answered() -> Iterator[tuple[Any, Any]]:
            for inputs, targets, outputs, original, share in batches:
                answers = yardstick.losses.answers(original[0])
                targets = answers if targets is None else targets
                compared = outputs[0], original[0], targets if self.labelled else answers
                if yardstick.task.last_axis:
                    compared = tuple(unpadded(each, inputs) for each in compared)  # type: ignore[assignment]
                ours, theirs, right = compared
                divergence = yardstick.losses.imitation(ours, theirs)
                divergence += yardstick.of_others(outputs, original)
                terms = [yardstick.fit(outputs[0], targets), divergence]
                sums.append(
                    share * as_array(torch.stack([*terms, *yardstick.drifts(outputs, original)]))
                )
                if callable(metric):
                    pairs.append((outputs[0], targets))
                yield as_array(ours), right.cpu().numpy()

        scores = score(yardstick.task, answered())
        loss, divergence, *drifts = np.sum(sums, 0, dtype=float).tolist()
        parts = scores.parts | {
            f"tensor {number}": Part(100 * drift, len(self.val.examples), "output")
            for number, drift in enumerate(drifts, 2)
        }
        if callable(metric):
            value = _own_metric(metric, pairs)
        elif metric == "balanced_error":
            value = scores.metrics.balanced_error or 0.0
        else:
            value = yardstick.error_by_own_loss(loss) or scores.error
        return Quality(scores, value, loss, divergence, parts)


def losses_by_part(before: dict[str, Part], after: dict[str, Part]) -> dict[str, float]:
    """The points that each class or output loses, less what chance explains: with few examples
    of many classes, one of them always looks worse."""
    losses = {}
    for name, old in before.items():
        flips = 1 + np.sqrt(2 * np.log(len(before)) * 0.05 * old.count)
        if old.kind == "output":
            losses[name] = after[name].error - old.error
        elif old.count >= 8:
            losses[name] = after[name].error - old.error - 100 * flips / old.count
    return losses


def _own_metric(metric: Any, pairs: list[tuple[Tensor, Tensor]]) -> float:
    """On all examples at once, or where their shapes differ, averaged over the batches."""
    if len({(outputs.shape[1:], targets.shape[1:]) for outputs, targets in pairs}) == 1:
        pairs = [(torch.cat([pair[0] for pair in pairs]), torch.cat([pair[1] for pair in pairs]))]
    values = [metric(*pair) for pair in pairs]
    try:
        return float(np.average([*map(float, values)], weights=[len(pair[0]) for pair in pairs]))
    except (TypeError, ValueError, RuntimeError) as error:
        raise BcdlError(f"metric must return one number, not {values[0]!r}.") from error

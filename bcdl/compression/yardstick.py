"""Losses in nats, the unit in which size has a price, for one model and its task."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bcdl.compression.goal import Goal, check_targets, fits
from bcdl.compression.reference import Reference
from bcdl.data.examples import Source
from bcdl.errors import require
from bcdl.tasks.losses import LEAST_NOISE, Losses
from bcdl.tasks.task import Task
from bcdl.tasks.weighting import class_weights

# A quantity is known up to its residuals. Without targets, this share of its variance stands in;
# and a model that is followed is kept to within the second share, however noisy its targets.
ASSUMED_NOISE, _MOST_NOISE = 0.05, 0.25
_SAMPLE = 2048  # examples that the variances are measured on


@dataclass(frozen=True)
class Yardstick:
    goal: Goal
    losses: Losses  # of the judged output
    others: list[Tensor]  # the variances of each further output
    labelled: bool  # the task can score the outputs by the targets
    own_loss: float  # the model's, by `goal.loss`

    @classmethod
    @torch.no_grad()
    def of(cls, task: Task, goal: Goal, reference: Reference, train: Source) -> "Yardstick":
        """Measured on the reference's examples. `train` gives the classes' frequencies."""
        examples = reference.examples
        spreads, misses, own, labelled, seen = [], [], [], False, 0
        for positions in examples.in_order():
            (outputs, *others), targets = reference(positions), examples.batch(positions)[1]
            labelled = targets is not None and (goal.loss is None or fits(task, outputs, targets))
            if labelled:
                check_targets(task, outputs, targets)
            if goal.loss and targets is not None:
                own.append(goal.loss(outputs, targets).item())
            if seen < _SAMPLE:
                seen += len(positions)
                judged = (
                    [task.rows(outputs)]
                    if task.kind == "regression"
                    else [outputs.flatten()[:1, None]]
                )
                spreads.append([_moments(rows) for rows in (*judged, *map(as_rows, others))])
                if labelled and task.kind == "regression":
                    misses.append(_moments(judged[0] - task.target_rows(targets, outputs)))
        spread, *further = (
            _variances(torch.stack(each).sum(0)) for each in zip(*spreads, strict=True)
        )
        noise = ASSUMED_NOISE * spread
        if misses:
            count, _, squares = torch.stack(misses).sum(0)
            noise = (squares / count).float().to(spread.device).maximum(LEAST_NOISE * spread)
            noise = noise if goal.knows_loss else noise.minimum(_MOST_NOISE * spread)
        weights = _weights(task, goal, tuple(outputs.shape[1:]), train)
        losses = Losses(task, noise.to(examples.device), weights)
        further = [variances.to(examples.device) for variances in further]
        return cls(goal, losses, further, labelled, sum(own) / max(1, len(own)))

    @property
    def task(self) -> Task:
        return self.losses.task

    def fit(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """A user's loss for regression is scaled as a Gaussian's is: to 1/2 for the model."""
        if self.goal.loss is None:
            return self.losses.fit(outputs, targets)
        if self.task.kind == "classification" and not targets.is_floating_point():
            targets = targets.squeeze(1) if targets.shape[1:] == (1,) else targets
        loss = self.goal.loss(outputs, targets)
        return (
            loss / (2 * max(abs(self.own_loss), 1e-12)) if self.task.kind == "regression" else loss
        )

    def drifts(self, outputs: list[Tensor], original: list[Tensor]) -> list[Tensor]:
        """For each output but the first, the share of its variance that has changed."""
        triples = zip(outputs[1:], original[1:], self.others, strict=True)
        return [(as_rows(new - old).square() / variances).mean() for new, old, variances in triples]

    def of_others(self, outputs: list[Tensor], original: list[Tensor]) -> Tensor:
        return sum(self.drifts(outputs, original), outputs[0].new_zeros(())) / (2 * ASSUMED_NOISE)


def _weights(task: Task, goal: Goal, shape: tuple[int, ...], train: Source) -> Tensor | None:
    if goal.class_weights is None:
        return None
    labels = train.labels
    require(labels is not None, "class_weights needs targets of one shape. Pass a loss instead.")
    assert labels is not None
    if task.kind == "classification" and labels.shape[1:] == shape:
        labels = task.target_rows(labels, labels)
    weights = class_weights(goal.class_weights, task, task.width(shape), labels.cpu().numpy())
    return None if weights is None else torch.from_numpy(weights).to(train.device)


def as_rows(output: Tensor) -> Tensor:
    """Only a vector's entries are told apart: another output's axes may differ between batches."""
    return output if output.dim() == 2 and output.shape[1] <= 64 else output.reshape(-1, 1)


def _moments(rows: Tensor) -> Tensor:
    wide = rows.cpu().double()
    return torch.stack([torch.full_like(wide[0], len(wide)), wide.sum(0), wide.square().sum(0)])


def _variances(moments: Tensor) -> Tensor:
    """An output that never changes has its size as the yardstick."""
    count, sums, squares = moments
    variances = squares / count - (sums / count) ** 2
    varies = variances > 1e-12 * squares / count
    return torch.where(varies, variances, squares / count).clamp(min=1e-30).float()

"""Losses in nats, the unit in which size has a price, for one model and its task."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from bcdl.compression.goal import Goal, Loss, check_targets, fits
from bcdl.compression.reference import Reference
from bcdl.data.examples import Source
from bcdl.errors import BcdlError, require
from bcdl.tasks.losses import LEAST_NOISE, Losses
from bcdl.tasks.task import IGNORED, Task
from bcdl.tasks.weighting import class_weights

# A quantity is known up to its residuals. Without targets, this share of its variance stands in;
# and a model that is followed is kept to within the second share, however noisy its targets.
ASSUMED_NOISE, _MOST_NOISE = 0.05, 0.25
_MOST_APART = 64  # entries of a vector that each get a variance of their own


@dataclass(frozen=True)
class Yardstick:
    goal: Goal
    losses: Losses  # of the judged output
    others: list[Tensor]  # the variances of each further output
    labelled: bool  # the task can score the outputs by the targets
    own_loss: float  # the model's, by `goal.loss`
    target_variance: float  # where `goal.loss` scores a regression; else 0

    @classmethod
    @torch.no_grad()
    def of(cls, task: Task, goal: Goal, reference: Reference, train: Source) -> "Yardstick":
        """Measured on the reference's examples. `train` gives the classes' frequencies."""
        examples, regresses = reference.examples, task.kind == "regression"
        moments: dict[int | str, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64))
        own_loss, labelled, skipped = 0.0, False, task.has_classes
        for positions in examples.in_order():
            (outputs, *others), targets = reference(positions), examples.batch(positions)[1]
            rows: dict[int | str, Tensor] = dict(enumerate(map(as_rows, others)))
            rows |= {"outputs": task.rows(outputs)} if regresses else {}
            skipped = skipped and targets is not None and bool((targets == IGNORED).all())
            if targets is not None:
                if labelled := goal.loss is None or fits(task, outputs, targets):
                    check_targets(task, outputs, targets)
                if labelled and regresses:
                    rows["misses"] = rows["outputs"] - task.target_rows(targets, outputs)
                if goal.loss:
                    loss = _users_loss(goal.loss, task, outputs, targets)
                    own_loss += loss.item() * len(positions) / len(examples)
                    rows |= {"targets": as_rows(targets)} if regresses else {}
            for name, values in rows.items():
                moments[name] = moments[name] + _moments(values)
        require(not skipped, f"Every held-out target is {IGNORED}, which is skipped. Give others.")

        variances = {name: _variances(each).to(examples.device) for name, each in moments.items()}
        spread = variances.get("outputs", torch.ones(()))
        noise = ASSUMED_NOISE * spread
        if "misses" in moments:
            count, _, squares = moments["misses"]
            noise = (squares / count).to(spread).maximum(LEAST_NOISE * spread)
            noise = noise if goal.knows_loss else noise.minimum(_MOST_NOISE * spread)
        losses = Losses(
            task, noise, _weights(task, goal, tuple(outputs.shape[1:]), train, examples)
        )
        further = [variances[number] for number in range(len(others))]
        target_variance = float(variances["targets"].mean()) if "targets" in moments else 0.0
        return cls(goal, losses, further, labelled, own_loss, target_variance)

    @property
    def task(self) -> Task:
        return self.losses.task

    def fit(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """A user's loss for regression is scaled as a Gaussian's is: to 1/2 for the model."""
        if self.goal.loss is None:
            return self.losses.fit(outputs, targets)
        loss = _users_loss(self.goal.loss, self.task, outputs, targets)
        return (
            loss / (2 * max(abs(self.own_loss), 1e-12)) if self.task.kind == "regression" else loss
        )

    def error_by_own_loss(self, nats: float) -> float | None:
        """A user's loss for regression, in percent of the targets' variance."""
        if not self.target_variance:
            return None
        return 100 * nats * 2 * max(abs(self.own_loss), 1e-12) / self.target_variance

    def drifts(self, outputs: list[Tensor], original: list[Tensor]) -> list[Tensor]:
        """For each output but the first, the share of its variance that has changed."""
        triples = zip(outputs[1:], original[1:], self.others, strict=True)
        return [(as_rows(new - old).square() / variances).mean() for new, old, variances in triples]

    def of_others(self, outputs: list[Tensor], original: list[Tensor]) -> Tensor:
        return sum(self.drifts(outputs, original), outputs[0].new_zeros(())) / (2 * ASSUMED_NOISE)


def _users_loss(loss: Loss, task: Task, outputs: Tensor, targets: Tensor) -> Tensor:
    if task.kind == "classification" and not targets.is_floating_point():
        targets = targets.squeeze(1) if targets.shape[1:] == (1,) else targets
    try:
        value = loss(outputs, targets)
    except torch.OutOfMemoryError:
        raise
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise BcdlError(
            f"loss fails on outputs of shape {tuple(outputs.shape)} and {targets.dtype} targets of "
            f"shape {tuple(targets.shape)}: {error}"
        ) from error
    require(
        isinstance(value, Tensor) and value.numel() == 1,
        "loss must return a tensor of one number: the mean over the batch.",
    )
    return value.reshape(())


def _weights(
    task: Task, goal: Goal, shape: tuple[int, ...], train: Source, val: Source
) -> Tensor | None:
    if goal.class_weights is None:
        return None
    labels = val.labels if train.labels is None else train.labels
    require(labels is not None, "class_weights needs targets of one shape. Pass a loss instead.")
    assert labels is not None
    if task.kind == "classification" and labels.shape[1:] == shape:
        labels = task.target_rows(labels, labels)
    weights = class_weights(goal.class_weights, task, task.width(shape), labels.cpu().numpy())
    return None if weights is None else torch.from_numpy(weights).to(train.device)


def as_rows(output: Tensor) -> Tensor:
    """Only a vector's entries are told apart: another output's axes may differ between batches."""
    return output if output.dim() == 2 and output.shape[1] <= _MOST_APART else output.reshape(-1, 1)


def _moments(rows: Tensor) -> Tensor:
    wide = rows.cpu().double()
    return torch.stack([torch.full_like(wide[0], len(wide)), wide.sum(0), wide.square().sum(0)])


def _variances(moments: Tensor) -> Tensor:
    """An output that never changes has its size as the yardstick."""
    count, sums, squares = moments
    variances = squares / count - (sums / count) ** 2
    varies = variances > 1e-12 * squares / count
    return torch.where(varies, variances, squares / count).clamp(min=1e-30).float()

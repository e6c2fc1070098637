"""Losses in nats, the unit in which size has a price, for one model and its task."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from bcdl.capture.calls import as_array, tensors_in, unpadded
from bcdl.compression.evaluate.reference import Reference
from bcdl.data.examples import Source
from bcdl.errors import BcdlError, require
from bcdl.graph.weights import Array
from bcdl.tasks import Kind
from bcdl.tasks.losses import LEAST_NOISE, Losses
from bcdl.tasks.outputs import Moments, Output, outputs_of
from bcdl.tasks.task import IGNORED, Task
from bcdl.tasks.weighting import class_weights

Loss = Callable[[Tensor, Tensor], Tensor]  # (outputs, targets) -> the mean over the batch
Metric = Literal["error", "balanced_error"] | Callable[[Tensor, Tensor], float]

ASK = "Say which it is with task=classification, binary, multilabel or regression."
_SAMPLE_BATCHES, _SAMPLE_BATCH = 8, 32  # on which the outputs' scales are measured
# A model that is followed is kept to this share of its variance, however noisy its targets.
_MOST_NOISE = 0.25


@dataclass(frozen=True)
class Scoring:
    """What the user says about it. Unless the loss that the model was trained with is known, its
    own outputs are followed. That keeps its behaviour whatever the loss was."""

    kind: Kind | None = None  # inferred if None
    names: tuple[str, ...] = ()
    metric: Metric | None = None
    loss: Loss | None = None
    class_weights: Any = None  # as `tasks.weighting.class_weights` takes them
    knows_loss: bool = False  # it is `loss`, or else the task's own with `class_weights`


@dataclass(frozen=True)
class Criterion:
    scoring: Scoring
    outputs: list[Output]
    losses: list[Losses]  # of each output's rows
    labelled: bool  # the task can score the first output by the targets
    loss_scale: float  # of the user's loss

    @classmethod
    @torch.no_grad()
    def of(
        cls, task: Task, known: bool, scoring: Scoring, val: Reference, train: Source
    ) -> "Criterion":
        """The outputs' scales are measured on `train`, and their residuals on `val`."""
        first, *others = outputs_of(task, _sample(val.model, train, task), guessed=not known)
        task, examples, regresses = first.task, val.examples, task.kind == "regression"
        misses, own_loss, labelled, skipped = Moments(), 0.0, False, task.has_classes
        for positions in examples.in_order() if examples.labelled else ():
            outputs, targets = val(positions)[0], examples.batch(positions)[1]
            skipped = skipped and bool((targets == IGNORED).all())
            if labelled := scoring.loss is None or fits(task, outputs, targets):
                check_targets(task, outputs, targets)
            if labelled and regresses:
                misses.add(as_array(first.rows(outputs) - first.target_rows(targets, outputs)))
            if scoring.loss and regresses:
                loss = _users_loss(scoring.loss, task, outputs, targets)
                own_loss += loss.item() * len(positions) / len(examples)
        message = f"Every validation target is {IGNORED}, which is skipped. Give others."
        require(not (examples.labelled and skipped), message)
        if misses.count:
            most = np.inf if scoring.knows_loss else _MOST_NOISE * first.variances
            first = replace(first, noise=misses.power.clip(LEAST_NOISE * first.variances, most))

        def losses(output: Output, weights: Tensor | None = None) -> Losses:
            noise = torch.tensor(output.noise, dtype=torch.float32, device=examples.device)
            return Losses(output.task, noise, weights)

        shape = tuple(val(examples.in_order()[0][:1])[0].shape[1:])
        weights = _weights(task, scoring, shape, train, examples)
        # A user's loss for regression is scaled as a Gaussian's is: to 1/2 for the model.
        scale = 1 / (2 * max(abs(own_loss), 1e-12)) if regresses else 1
        all_losses = [losses(first, weights), *map(losses, others)]
        return cls(scoring, [first, *others], all_losses, labelled, scale)

    @property
    def task(self) -> Task:
        return self.outputs[0].task

    def fit(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Of the first output."""
        if self.scoring.loss:
            return self.loss_scale * _users_loss(self.scoring.loss, self.task, outputs, targets)
        first = self.outputs[0]
        return self.losses[0].fit(first.rows(outputs), first.target_rows(targets, outputs))

    def imitation(self, number: int, ours: Tensor, theirs: Tensor, heat: float = 1) -> Tensor:
        """The divergence of the output with this number."""
        output = self.outputs[number]
        return self.losses[number].imitation(output.rows(ours), output.rows(theirs), heat)


def _sample(model: torch.nn.Module, train: Source, task: Task) -> Iterator[list[Array]]:
    """Some batches of outputs. They differ in size, and in shape if the inputs do, so that it
    shows which axes keep their length."""
    batches = train.in_order(min(_SAMPLE_BATCH, train.batch_size))
    chosen = batches[:: -(-len(batches) // _SAMPLE_BATCHES)]
    by_shape = {str([x.shape for x in tensors_in(train.batch(p[:1])[0])]): p for p in batches}
    chosen += [positions[:1] for positions in list(by_shape.values())[:_SAMPLE_BATCHES]]
    reference = Reference(model, train)
    for positions in chosen:
        inputs = train.batch(positions)[0]
        outputs = unpadded(reference(positions, inputs), inputs, task.last_axis)
        require(
            not outputs[0].isnan().any(),
            "The model's output is not a number for some inputs. Check that they are finite, and "
            "prepared as in training.",
        )
        yield list(map(as_array, outputs))
        if task.has_classes and task.last_axis and len(outputs) == 1:
            return  # logits have no scale to measure, and a vocabulary's take long


def fits(task: Task, outputs: Tensor, targets: Tensor) -> bool:
    """Whether the task can score these outputs by these targets."""
    answers = len(task.rows(outputs)) if task.has_classes else outputs.numel()
    return targets.numel() in (answers, outputs.numel())


def check_targets(task: Task, outputs: Tensor, targets: Tensor) -> None:
    """Refuses a batch's targets if the outputs cannot be compared with them."""
    shapes = [tuple(tensor.shape[1:]) for tensor in (outputs, targets)]
    require(
        fits(task, outputs, targets),
        f"For {task.kind}, outputs of shape {shapes[0]} cannot be compared with targets of shape "
        f"{shapes[1]}. Give targets that fit, name another task, or pass a loss.",
    )
    if task.kind == "regression":
        return
    known = task.target_rows(targets, outputs)
    known = known[known != IGNORED]
    top = task.width(shapes[0]) - 1 if task.kind == "classification" else 1
    if len(known):
        lowest, highest = known.min().item(), known.max().item()
        whole = task.kind != "classification" or bool((known % 1 == 0).all())
        require(
            whole and 0 <= lowest <= highest <= top,
            f"For {task.kind}, targets are classes from 0 to {top}. These run from {lowest:g} to "
            f"{highest:g}. Number the classes from 0, or name another task.",
        )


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
    task: Task, scoring: Scoring, shape: tuple[int, ...], train: Source, val: Source
) -> Tensor | None:
    if scoring.class_weights is None:
        return None
    labels = val.labels if train.labels is None else train.labels
    require(labels is not None, "class_weights needs targets of one shape. Pass a loss instead.")
    assert labels is not None
    if task.kind == "classification" and labels.shape[1:] == shape:
        labels = task.target_rows(labels, labels)
    weights = class_weights(scoring.class_weights, task, task.width(shape), labels.cpu().numpy())
    return None if weights is None else torch.from_numpy(weights).to(train.device)

"""How good a program is on validation data."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from bcdl.capture.module import ProgramModule
from bcdl.data.examples import Examples
from bcdl.errors import require
from bcdl.graph.ops import Activation
from bcdl.graph.program import Program
from bcdl.training.metrics import outputs

Loss = Callable[[Tensor, Tensor], Tensor]  # (outputs, targets) -> the mean over the batch
_LEAST_ODDS = 1e-7


class Quality(NamedTuple):
    error: float  # percent misclassified; for regression, the loss in percent of the variance
    loss: float


class Judge:
    """Compares programs with the uncompressed one. Integer targets are classes."""

    def __init__(self, dense: Program, val: Examples, loss: Loss | None = None) -> None:
        self.val = val.as_stored()
        self.classifies = not val.targets.is_floating_point()
        last = dense.nodes[-1].op
        self.gives_probabilities = dense.ends_in_softmax
        self.output_shape = dense.output_shape
        self.binary = self.output_shape in ((), (1,))
        if self.binary and isinstance(last, Activation):
            self.gives_probabilities = last.kind == "sigmoid"
        self.loss = loss or (self._cross_entropy if self.classifies else _squared_error)
        self.check(val)
        self.baseline = self(dense)

    def check(self, examples: Examples) -> None:
        """Refuses targets that the model's outputs cannot be compared with."""
        targets, shape = examples.labels, self.output_shape
        if self.classifies:
            classes, positions = (2, ()) if self.binary else (shape[0], shape[1:])
            lowest, highest = int(targets.min()), int(targets.max())
            require(
                targets.shape[1:] == positions and 0 <= lowest <= highest < classes,
                f"Integer targets are classes from 0 to {classes - 1}, of shape {positions} for "
                f"each example. These run from {lowest} to {highest}, in shape "
                f"{tuple(targets.shape[1:])}. For one-hot rows, pass targets.argmax(1).",
            )
        elif self.loss is _squared_error:
            one_hot = (targets * (1 - targets) == 0).all() and targets.sum() == len(targets)
            require(
                targets[0].numel() == prod(shape) and not (one_hot and prod(shape) > 1),
                f"Float targets are regressed, on {prod(shape)} outputs, and these do not fit. "
                "Give classes as integers, as by targets.argmax(1) or .long(), or pass a loss.",
            )

    @property
    def blind_error(self) -> float:
        """The error of the best constant answer."""
        labels = self.val.labels.flatten()
        return 100 * (1 - int(labels.bincount().max()) / len(labels)) if self.classifies else 100

    def __call__(self, program: Program) -> Quality:
        predicted = outputs(ProgramModule(program).to(self.val.device), self.val)
        targets = self.val.labels
        loss = self.loss(predicted, targets).item()
        if self.classifies:
            wrong = self.logits(predicted).argmax(1) != targets
            return Quality(100 * int(wrong.sum()) / targets.numel(), loss)
        return Quality(100 * loss / max(targets.var(0, correction=0).mean().item(), 1e-12), loss)

    def increase(self, program: Program) -> float:
        """In percentage points."""
        return round(self(program).error - self.baseline.error, 9)

    def logits(self, predicted: Tensor) -> Tensor:
        """One for each class, whether the model ends in logits, probabilities or a single unit."""
        if self.binary:
            second = predicted.logit(_LEAST_ODDS) if self.gives_probabilities else predicted
            return F.pad(second.reshape(-1, 1), (1, 0))
        return (predicted + _LEAST_ODDS).log() if self.gives_probabilities else predicted

    def nats(self, predicted: Tensor, targets: Tensor) -> Tensor:
        """The loss as a negative log-likelihood, the unit in which size has a price. For
        regression that is a Gaussian's, with the uncompressed model's loss as its variance."""
        loss = self.loss(predicted, targets)
        return loss if self.classifies else loss / (2 * max(abs(self.baseline.loss), 1e-12))

    def _cross_entropy(self, predicted: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(predicted), targets)


def _squared_error(predicted: Tensor, targets: Tensor) -> Tensor:
    return F.mse_loss(predicted, targets.reshape(predicted.shape).to(predicted.dtype))

"""Each task's losses in torch, as nats for each answer: the unit in which size has a price."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from bcdl.tasks.task import LEAST_ODDS, Task

LEAST_NOISE = 1e-4  # a regression is never taken to explain more than the rest of its variance


@dataclass(frozen=True, eq=False)
class Losses:
    """Regression is scored by a Gaussian with one of `variances` for each output. `weights` say
    how much each class counts, or each label's yes against its no."""

    task: Task
    variances: Tensor | float = 1.0
    weights: Tensor | None = None

    def logits(self, outputs: Tensor) -> Tensor:
        """Rows of logits, whether or not the model ends in probabilities."""
        rows = self.task.rows(outputs)
        if not self.task.probabilities:
            return rows
        if self.task.kind == "classification":
            return (rows + LEAST_ODDS).log()
        return rows.logit(LEAST_ODDS)

    def chances(self, outputs: Tensor) -> Tensor:
        """The outputs as probabilities, in their own shape. A regression's stay as they are."""
        if self.task.probabilities or self.task.kind == "regression":
            return outputs
        if self.task.kind == "classification":
            return outputs.softmax(-1 if self.task.last_axis else 1)
        return outputs.sigmoid()

    def answers(self, outputs: Tensor) -> Tensor:
        """What the model says, shaped as targets are."""
        if self.task.kind == "classification":
            return outputs.argmax(-1 if self.task.last_axis else 1)
        return outputs if self.task.kind == "regression" else (self.chances(outputs) > 0.5).float()

    def fit(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean negative log-likelihood of the targets, less a constant."""
        task, rows = self.task, self.logits(outputs)
        targets = task.target_rows(targets, outputs)
        if task.kind == "regression":
            return ((rows - targets).square() / (2 * self.variances)).mean()
        if task.kind == "classification":
            return F.cross_entropy(rows, targets.long(), self.weights)
        targets, weights = targets.view_as(rows).to(rows.dtype), None
        if self.weights is not None:
            weights = torch.lerp(self.weights[0], self.weights[1], targets)
        return F.binary_cross_entropy_with_logits(rows, targets, weights)

    def likelihood(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """As `fit`, but summed over a row's outputs, as the evidence bound needs it. Regression
        takes the variances that explain this batch best, which leaves half their logs."""
        if self.task.has_classes:
            return self.fit(outputs, targets)
        rows = self.task.rows(outputs)
        if self.task.kind == "multilabel":
            return self.fit(outputs, targets) * rows.shape[1]
        misses = (rows - self.task.target_rows(targets, outputs)).square().mean(0)
        return (misses / self.variances + LEAST_NOISE).log().sum() / 2

    def imitation(self, outputs: Tensor, taught: Tensor, heat: float = 1.0) -> Tensor:
        """The mean KL divergence of these outputs from a teacher's. Heat softens both, and the
        factor heat² keeps the gradient's size (Hinton et al. 2015)."""
        if self.task.kind == "regression":
            return self.fit(outputs, taught)
        ours, theirs = (self.logits(each) / heat for each in (outputs, taught))
        if self.task.kind != "classification":
            ours, theirs = (F.pad(logits.reshape(-1, 1), (1, 0)) for logits in (ours, theirs))
        theirs = theirs.log_softmax(1).clamp(min=-1e4)  # a masked class has a logit of -inf
        ours = ours.log_softmax(1).clamp(min=-1e4)
        return heat**2 * F.kl_div(ours, theirs, reduction="batchmean", log_target=True)

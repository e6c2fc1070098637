"""Each task's losses in torch, as nats for each answer: the unit in which size has a price."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from bcdl.tasks.task import LEAST_ODDS, Task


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

    def fit(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean negative log-likelihood of the targets, less a constant."""
        task, rows = self.task, self.logits(outputs)
        targets = task.target_rows(targets, outputs)
        if task.kind == "regression":
            return ((rows - targets).square() / (2 * self.variances)).mean()
        if task.kind == "classification":
            return F.cross_entropy(rows, targets, self.weights)
        targets, weights = targets.view_as(rows).to(rows.dtype), None
        if self.weights is not None:
            weights = torch.lerp(*self.weights.view(2, -1), targets)
        return F.binary_cross_entropy_with_logits(rows, targets, weights)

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

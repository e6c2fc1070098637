"""Random probes of the curvature of the divergence from a model's outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bcdl.capture.calls import Inputs, unpadded
from bcdl.compression.evaluate.criterion import Criterion
from bcdl.compression.network.base import Runner
from bcdl.tasks.losses import Losses
from bcdl.tasks.task import LEAST_ODDS

_DOUBT_ROWS = 256  # on which the usual doubt is measured
# An answer counts by its doubt to the power 1 - this. The Fisher information alone would ignore the
# answers that the model is sure of, though on new inputs many of them are near to changing.
_EVEN = 0.5


class Probes:
    """The divergence is the sum over the outputs of the mean KL for each answer. Padded positions
    do not count."""

    def __init__(self, runner: Runner, batches: Sequence[Inputs], criterion: Criterion) -> None:
        self.criterion, first, doubts = criterion, criterion.losses[0], []
        for batch in batches if first.task.kind != "regression" else ():
            doubts.append(_chances(first, first.logits(self.rows(runner(batch), batch)[0]))[1])
            self._usual_doubt = float(torch.cat(doubts).mean().clamp(min=LEAST_ODDS))
            if sum(map(len, doubts)) >= _DOUBT_ROWS:
                break

    def rows(self, tensors: list[Tensor], inputs: Inputs) -> list[Tensor]:
        """Each output with a row for each position that counts."""
        real = unpadded(tensors, inputs, self.criterion.task.last_axis)
        return [each.rows(x.float()) for each, x in zip(self.criterion.outputs, real, strict=True)]

    def draw(self, rows: list[Tensor], generator: torch.Generator) -> Tensor:
        """A random number whose gradient g has E[ggᵀ] = the Hessian of the divergence, times the
        first output's rows. That Hessian is the Fisher information, so it needs no labels.

        For logits it is diag(p) - ppᵀ, the covariance of √p·ε - p Σ(√p·ε) for random signs ε.
        Unlike a sampled label, that reaches every class each time.
        """
        total = rows[0].new_zeros(())
        for losses, part in zip(self.criterion.losses, rows, strict=True):
            noise, answers = _signs(part, generator), max(part.numel(), 1)
            if losses.task.kind == "regression":
                noise /= losses.variances**0.5
            else:
                part = losses.logits(part)
                chances, doubts = _chances(losses, part.detach())
                if losses.task.kind == "classification":
                    answers = len(part)
                    noise *= chances.sqrt()
                    noise -= chances.mul_(noise.sum(1, keepdim=True))
                else:
                    noise *= doubts.sqrt()
                noise *= (self._usual_doubt / doubts.clamp(min=LEAST_ODDS)) ** (_EVEN / 2)
            # A masked class has a logit of -inf, which spoils this sum but not its gradient.
            total = total + part.flatten() @ noise.flatten() * (len(rows[0]) / answers) ** 0.5
        return total


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    """Eight from each random byte, as drawing is slow and is done on the CPU."""
    drawn = torch.randint(256, (-(-like.numel() // 8),), generator=generator, dtype=torch.uint8)
    bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
    signs = (2.0 * bits - 1).to(like.device).index_select(0, drawn.to(like.device).int())
    return signs.flatten()[: like.numel()].view(like.shape)


def _chances(losses: Losses, logits: Tensor) -> tuple[Tensor, Tensor]:
    """With each answer's doubt, which is the trace of its Hessian."""
    if losses.task.kind == "classification":
        chances = logits.softmax(1)
        return chances, 1 - torch.linalg.vector_norm(chances, dim=1, keepdim=True).square()
    return logits.sigmoid(), logits.sigmoid() * (-logits).sigmoid()

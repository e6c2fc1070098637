"""How far a model's outputs have moved, and random probes of that divergence's curvature."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

import torch
from torch import Tensor

from bcdl.capture.calls import Inputs, unpadded
from bcdl.compression.calibration.sketch import TINY, typical
from bcdl.compression.subject import Runner
from bcdl.compression.yardstick import ASSUMED_NOISE
from bcdl.errors import require
from bcdl.tasks.losses import Losses
from bcdl.tasks.task import LEAST_ODDS, Task

_SPREAD_ROWS = 256
_SPREAD_BATCHES = 64
# An answer counts by its doubt to the power 1 - this. The Fisher information alone would ignore the
# answers that the model is sure of, though on new inputs many of them are near to changing.
_EVEN = 0.5


class Probes:
    """The divergence is the mean KL for each answer of the judged output, plus the same for each
    other output, taken as a regression. Padded positions do not count."""

    def __init__(self, runner: Runner, batches: Sequence[Inputs], task: Task | None) -> None:
        self._task = task
        found: list[list[Tensor]] = []
        for number in torch.randperm(len(batches), generator=torch.Generator())[:_SPREAD_BATCHES]:
            found.append(self.rows(runner.outputs(batches[number]), batches[number]))
            if sum(len(rows[0]) for rows in found) >= _SPREAD_ROWS:
                break
        self.losses = [
            Losses(replace(task, last_axis=True))
            if task and task.kind != "regression" and not number
            else Losses(Task("regression"), ASSUMED_NOISE * _variances(parts))
            for number, parts in enumerate(zip(*found, strict=True))
        ]
        judged = self.losses[0]
        if judged.task.kind != "regression":
            doubts = [_chances(judged, judged.logits(rows[0]))[1].flatten() for rows in found]
            self._usual_doubt = float(torch.cat(doubts).mean().clamp(min=LEAST_ODDS))
        self.information = inf  # the divergence of a model that always gives the mean output
        if len({rows[0].shape[1] for rows in found}) == 1:
            some = torch.cat([rows[0][:_SPREAD_ROWS] for rows in found])
            self.information = float(judged.imitation(some.mean(0).expand_as(some), some)) or inf

    def rows(self, outputs: Sequence[Tensor], inputs: Inputs) -> list[Tensor]:
        """Each output with a row for each position that counts."""
        found = []
        for number, output in enumerate(outputs):
            output = torch.atleast_1d(output).float()
            output = unpadded(output, inputs) if output.ndim == 3 else output
            task = self._task if self._task and not number else Task(last_axis=output.ndim == 3)
            found.append(task.rows(output))
        require(
            not found[0].isnan().any(),
            "The model's output is not a number for some calibration inputs. Check that they are "
            "finite, and prepared as in training.",
        )
        return found

    def draw(self, rows: list[Tensor], generator: torch.Generator) -> Tensor:
        """A random number whose gradient g has E[ggᵀ] = the Hessian of the divergence, times the
        number of judged rows. That Hessian is the Fisher information, so it needs no labels.

        For logits it is diag(p) - ppᵀ, the covariance of √p·ε - p Σ(√p·ε) for random signs ε.
        Unlike a sampled label, that reaches every class each time.
        """
        total = rows[0].new_zeros(())
        for losses, part in zip(self.losses, rows, strict=True):
            signs = torch.empty(part.shape).bernoulli_(generator=generator).mul_(2).sub_(1)
            noise, answers = signs.to(part.device), part.numel()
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


def _chances(losses: Losses, logits: Tensor) -> tuple[Tensor, Tensor]:
    """With each answer's doubt, which is the trace of its Hessian."""
    if losses.task.kind == "classification":
        chances = logits.softmax(1)
        return chances, 1 - torch.linalg.vector_norm(chances, dim=1, keepdim=True).square()
    return logits.sigmoid(), logits.sigmoid() * (-logits).sigmoid()


def _variances(parts: Sequence[Tensor]) -> Tensor:
    """Of each column, over batches of rows. A constant one goes by its size instead."""
    if len({part.shape[1] for part in parts}) > 1:  # it is as wide as its text is long
        parts = [part.reshape(-1, 1) for part in parts]
    rows = torch.cat(list(parts))
    variances, squares = rows.var(0, correction=0), rows.square().mean(0)
    varies = variances > torch.finfo().eps ** 2 * squares
    return variances.where(varies, squares.maximum(typical(squares))).clamp(min=TINY)

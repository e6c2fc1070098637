"""Rounds one layer, so as to minimise the divergence plus a price on each nat of the file.

The divergence is ½ tr(R Δ C Δᵀ) for the error Δ. Rows are rounded in a few stages, and in each
stage a column at a time. Whatever is not rounded yet moves to make up for the error so far, so a
weight's error costs only its curvature c *given* the rest: a Schur complement of R times one of
C. A step s then costs c s²/24 and saves log s nats, which is best at s² = 12·price/c.

The file's length is about a Gaussian prior's -log p(w), which adds price/variance to C's diagonal
and pulls the weights towards zero where the data leaves them free. So each weight is rounded from
the mean of its Laplace posterior, given the weights before it, at a step that follows that
posterior's deviation.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from bcdl.capture.calls import as_array
from bcdl.compression.calibration.feedback import round_columns, stages
from bcdl.compression.calibration.sketch import Curvature, typical
from bcdl.graph.steps import snap

_UNIFORM = 12  # a rounding error's variance is the step squared, over this
# Rounded weights are more often zero than a Gaussian says. So the rate is taken as this share of
# the Gaussian's, plus this many nats for each step away from zero.
_PRIOR, _DEAD_ZONE = 0.6, 0.7
_BLIND_STEP = 0.25  # of the root mean square, where no effect is known: about 4 bits a weight
_BIAS_PRICE = 0.25  # biases are few, and their curvature is measured roughly
_TINY = 1e-30


@dataclass(frozen=True)
class Layer:
    """What is to be rounded. Rows form one or more equal groups, each with inputs of its own."""

    weight: Tensor  # (rows, columns)
    bias: Tensor
    rows: Curvature
    bias_curvature: float
    columns: Tensor | None = None  # (groups, columns, columns); None to round to the nearest
    mean: Tensor | None = None  # of the inputs, (groups, columns)
    kept: Tensor | None = None  # in a pruned layer, the weights that may be nonzero

    @property
    def density(self) -> float:
        """Among the rows and columns that are in use."""
        if self.kept is None:
            return 1.0
        return int(self.kept.sum()) / max(1, int(self.kept.any(0).sum() * self.kept.any(1).sum()))

    @property
    def variances(self) -> Tensor:
        """The mean square of each row's weights."""
        count = self.weight.shape[1] if self.kept is None else self.kept.sum(1).clamp(min=1)
        return (torch.linalg.vector_norm(self.weight, dim=1).square() / count).clamp(min=_TINY)

    def bias_for(self, weight: Tensor) -> Tensor:
        """The bias that keeps the mean output, with this weight instead."""
        if self.mean is None or not len(self.bias):
            return self.bias
        lost = (self.weight - weight).unflatten(0, (len(self.mean), -1))
        return self.bias + (lost @ self.mean[:, :, None]).flatten()


def damp(columns: Tensor, doubt: float, density: float) -> Tensor:
    """Adds the ridge to C, in place. In a pruned layer only a share of a weight's neighbours can
    make up for it, which on average scales all but the diagonal by that share."""
    diagonal = columns.diagonal(0, 1, 2).clamp(min=0)
    rounding_errors = 1e-4 * diagonal + 1e-6 * diagonal.mean(1, keepdim=True) + 1e-12
    columns *= density
    columns.diagonal(0, 1, 2).copy_(diagonal + doubt * typical(diagonal) + rounding_errors)
    return columns


def rounded(
    layer: Layer, price: float, limit: int, paths: int
) -> tuple[Tensor, Tensor, Tensor, float]:
    """Whole numbers within ±limit, each row's step, the bias and its step."""
    if layer.columns is not None:
        values, steps = _with_feedback(layer, layer.columns, price, limit, paths)
    else:
        curvature = layer.rows.diagonal / layer.weight.shape[1]
        blind = _BLIND_STEP * layer.variances.sqrt()
        steps = _steps(
            layer.weight, (_UNIFORM * price / curvature).sqrt().where(curvature > 0, blind), limit
        )
        values = (layer.weight / steps[:, None]).round_().clamp_(-limit, limit)
    # The step of an empty row is free to be whatever is cheapest to store.
    used = values.any(1)
    steps = steps.where(used, steps[used].median() if used.any() else steps[0])
    if not len(layer.bias):
        return values, steps, layer.bias, 0.0
    bias = layer.bias_for(values * steps[:, None])
    largest = float(bias.abs().max())
    step = (
        (_UNIFORM * _BIAS_PRICE * price / layer.bias_curvature) ** 0.5
        if layer.bias_curvature
        else largest / 256
    )
    step = float(snap(min(max(step, largest / 2**22), largest / 4) or float(steps[0])))
    return values, steps, (bias / step).round() * step, step


def _with_feedback(
    layer: Layer, columns: Tensor, price: float, limit: int, paths: int
) -> tuple[Tensor, Tensor]:
    groups, width = columns.shape[:2]
    # The last column is rounded first. The strongest then have the most others to make up for them.
    order = columns.diagonal(0, 1, 2).mean(0).argsort()
    columns = columns.index_select(1, order).index_select(2, order)
    diagonal = columns.diagonal(0, 1, 2).clone()
    variances = layer.variances
    profile = (variances.reciprocal() @ layer.weight.square())[order]
    profile = (profile / typical(profile).clamp(min=_TINY)).clamp(min=0.01)
    values, steps = torch.empty_like(layer.weight), torch.empty_like(variances)
    rows = layer.rows
    if layer.kept is not None:
        rows = rows.scaled(layer.density).plus((1 - layer.density) * rows.diagonal)
    own_prior = price / (variances * diagonal.median())
    carried = values.new_zeros(rows.factor.shape[1], width)
    factored = None
    for stage, importance, gain in stages(rows, own_prior, variances, groups == 1):
        weight = layer.weight[stage][:, order]
        target = (weight - gain @ carried).view(groups, -1, width)
        strength = (importance * variances[stage]).view(groups, -1).mean(1, keepdim=True)
        if factored is None or not 0.5 < float(strength / factored) < 2:
            factored, prior = strength, _PRIOR * price / (strength * profile).clamp(min=_TINY)
            columns.diagonal(0, 1, 2).copy_(diagonal + prior)
            lower = torch.linalg.cholesky(columns)
            given_rest = lower.diagonal(0, 1, 2).square()
        target -= torch.cholesky_solve((target * prior[:, None]).mT, lower).mT
        curvature = importance.view(groups, -1, 1) * given_rest[:, None]
        step = (_UNIFORM * price / curvature.mean(2).flatten()).sqrt()
        step = steps[stage] = _steps(target.flatten(0, 1), step, limit)
        units = step.view(groups, -1, 1)
        dead = _DEAD_ZONE * price / (curvature * units.square()).clamp(min=_TINY)
        if layer.kept is not None:
            pruned = ~layer.kept[stage][:, order].view_as(target)
            target, dead = target.masked_fill(pruned, 0), dead.masked_fill(pruned, 1 / _TINY)
        found = round_columns(target / units, lower, dead, limit, paths).flatten(0, 1)
        values[stage] = found[:, order.argsort()]
        carried += rows.factor[stage].T @ (found * step[:, None] - weight)
    return values, steps


def _steps(weight: Tensor, wanted: Tensor, limit: int) -> Tensor:
    """Storable steps. Where ±limit of the wanted one would not span its row, it is the wider step
    of least squared error, which at few bits clips the largest weights."""
    spanning = weight.abs().amax(1) / limit
    if (spanning > wanted).any():
        factors = 2 ** torch.arange(0.125, -3, -0.25, device=weight.device)
        tried = (factors[:, None] * spanning).maximum(wanted).clamp(min=_TINY)
        misses = [
            ((weight / step).round_().clamp_(-limit, limit) * step - weight).square().sum(1)
            for step in tried[:, :, None]
        ]
        wanted = tried.gather(0, torch.stack(misses).argmin(0, keepdim=True))[0]
    return torch.from_numpy(snap(as_array(wanted.clamp(1e-18, 1e18)))).to(weight.device)

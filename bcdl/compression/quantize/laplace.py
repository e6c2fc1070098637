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

from typing import NamedTuple

import torch
from torch import Tensor

from bcdl.compression.quantize.curvature import TINY, Curvature, typical
from bcdl.compression.quantize.feedback import round_blocks, round_columns, stages
from bcdl.compression.quantize.grid import MOST_BIAS_LEVELS, row_steps
from bcdl.compression.quantize.layer import MAX_COLUMNS, Layer, cholesky
from bcdl.export.gguf.blocks import BLOCK
from bcdl.graph.steps import snap

_UNIFORM = 12  # a rounding error's variance is the step squared, over this
# Rounded weights are more often zero than a Gaussian says. So the rate is taken as this share of
# the Gaussian's, plus this many nats for each step away from zero.
_PRIOR, _DEAD_ZONE = 0.6, 0.7
_FAINTEST_COLUMN = 0.01  # of the typical column's variance
_BIAS_PRICE = 0.25  # biases are few, and their curvature is measured roughly
_BIAS_LEVELS = 4, 256, MOST_BIAS_LEVELS  # up to the largest: fewest, with no known effect, most


def rounded(
    layer: Layer, price: float, limit: int, paths: int
) -> tuple[Tensor, Tensor, Tensor, float]:
    """Whole numbers within ±limit, each row's step, the bias and its step. With `layer.blocks`, the
    values and steps are of that grid, and levels answer to no price."""
    if layer.blocks and layer.blocks.levels:
        price = 0
    if layer.columns is None:
        values, steps = _by_diagonal(layer, price, limit)
    else:
        values, steps = _with_feedback(layer, layer.columns, price, limit, paths)
    if not layer.blocks:
        steps = _mended(layer, values, steps, limit)
    if not len(layer.bias):
        return values, steps, layer.bias, 0.0
    bias = layer.bias_for(values * _spread(steps, values))
    coarsest, step, finest = (float(bias.abs().max()) / levels for levels in _BIAS_LEVELS)
    if layer.bias_curvature:
        step = (_UNIFORM * _BIAS_PRICE * price / layer.bias_curvature) ** 0.5
    step = float(snap(min(max(step, finest), coarsest) or float(steps.flatten()[0].abs())))
    return values, steps, (bias / step).round() * step, step


def _mended(layer: Layer, values: Tensor, steps: Tensor, limit: int) -> Tensor:
    """Rows that are too coarse are rounded again, in place."""
    wanted = layer.coarsest_steps
    if (coarse := steps > wanted).any():
        steps[coarse] = row_steps(layer.weight[coarse], wanted[coarse], limit)
        values[coarse] = (layer.weight[coarse] / steps[coarse, None]).round().clamp(-limit, limit)
    # The step of an empty row is free to be whatever is cheapest to store.
    used = values.any(1)
    return steps.where(used, steps[used].median() if used.any() else steps[0])


def _spread(steps: Tensor, like: Tensor) -> Tensor:
    """So that those of rows, or of blocks, broadcast against the weights."""
    if steps.dim() == 1:
        return steps[:, None]
    return steps.repeat_interleave(like.shape[1] // steps.shape[1], 1)


def _by_diagonal(layer: Layer, price: float, limit: int) -> tuple[Tensor, Tensor]:
    """To the nearest step, or in a very wide layer, with feedback within each strip of columns."""
    curvature = (layer.rows.diagonal / layer.weight.shape[1]).clamp(min=TINY)
    wanted = (_UNIFORM * price / curvature).sqrt()
    if grid := layer.blocks:
        alike = torch.ones_like(layer.weight[0])
        steps = grid.steps(layer.weight, wanted.minimum(layer.coarsest_steps), alike)
    else:
        steps = row_steps(layer.weight, wanted, limit)
    units = _spread(steps, layer.weight)
    target = layer.weight / units
    if layer.wide is None or layer.kept is not None:
        return grid.nearest(target) if grid else target.round_().clamp_(-limit, limit), steps
    for strip in torch.arange(target.shape[1], device=target.device).split(MAX_COLUMNS // 4):
        lower = cholesky(Curvature(*(part[strip] for part in layer.wide)).dense()[None])
        if grid:
            found = round_blocks(layer.weight[None, :, strip], lower, units[None, :, strip], grid)
        else:
            part = target[None, :, strip]
            found = round_columns(part, lower, torch.zeros_like(part), limit, 1)
        target[:, strip] = found[0]
    return target, steps


class _Posterior(NamedTuple):
    """Of the columns, for rows of about one strength: their curvature times their variance."""

    strength: Tensor  # (groups, 1)
    prior: Tensor  # what the rate adds to C's diagonal
    lower: Tensor  # the Cholesky factor of the sum

    @classmethod
    def of(cls, columns: Tensor, prices: Tensor, strength: Tensor) -> "_Posterior":
        prior, precision = prices / strength.clamp(min=TINY), columns.clone()
        precision.diagonal(0, 1, 2).add_(prior.clamp_(max=1 / TINY))
        return cls(strength, prior, cholesky(precision))

    def suits(self, strength: Tensor) -> bool:
        return bool(((strength / self.strength).log2().abs() < 1).all())

    def mean(self, weight: Tensor) -> Tensor:
        return weight - torch.cholesky_solve((weight * self.prior[:, None]).mT, self.lower).mT


def _with_feedback(
    layer: Layer, columns: Tensor, price: float, limit: int, paths: int
) -> tuple[Tensor, Tensor]:
    groups, width = columns.shape[:2]
    # The last column is rounded first. The strongest then have the most others to make up for them.
    diagonal, order = columns.diagonal(0, 1, 2).mean(0).sort()
    columns = columns.index_select(1, order).index_select(2, order)
    rows, variances = layer.rows, layer.variances
    if layer.kept is not None:  # as `damp` does for the columns
        rows = rows.scaled(layer.density).plus((1 - layer.density) * rows.diagonal)
    # The coder takes a weight's variance as its row's times its column's, and so does the prior.
    profile = (variances.reciprocal() @ layer.weight.square())[order]
    prices = _PRIOR * price / (profile / typical(profile).clamp(min=TINY)).clamp(_FAINTEST_COLUMN)
    row_prior = price / (variances * diagonal.median()).clamp(min=TINY)

    values, back, grid = torch.empty_like(layer.weight), order.argsort(), layer.blocks
    steps = values.new_empty(len(values), width // BLOCK) if grid else torch.empty_like(variances)
    coarsest = layer.coarsest_steps
    carried, posterior = values.new_zeros(rows.factor.shape[1], width), None
    for stage, importance, gain in stages(rows, row_prior, variances, split=groups == 1):
        strength = (importance * variances[stage]).view(groups, -1).mean(1, keepdim=True)
        if posterior is None or (price and not posterior.suits(strength)):
            posterior = _Posterior.of(columns, prices, strength)
        weight = layer.weight[stage][:, order]
        target = (weight - gain @ carried).view(groups, -1, width)
        target = posterior.mean(target) if price else target
        given_rest = posterior.lower.diagonal(0, 1, 2).square()
        curvature = (importance.view(groups, -1, 1) * given_rest[:, None]).clamp_(min=TINY)
        wanted = (_UNIFORM * price / curvature.mean(2).flatten()).sqrt()
        if grid:
            wanted = wanted.minimum(coarsest[stage])
            steps[stage] = grid.steps(target[0][:, back], wanted, given_rest[0, back])
            units = _spread(steps[stage], weight)[None, :, order]
            found = round_blocks(target, posterior.lower, units, grid)
        else:
            steps[stage] = row_steps(target.flatten(0, 1), wanted, limit)
            units = steps[stage].view(groups, -1, 1)
            dead = _DEAD_ZONE * price / curvature.mul_(units.square()).clamp_(min=TINY)
            if layer.kept is not None:
                pruned = ~layer.kept[stage][:, order].view_as(target)
                target, dead = target.masked_fill(pruned, 0), dead.masked_fill(pruned, 1 / TINY)
            found = round_columns(target / units, posterior.lower, dead, limit, paths)
        values[stage] = found.flatten(0, 1)[:, back]
        carried += rows.factor[stage].T @ ((found * units).flatten(0, 1) - weight)
    return values, steps

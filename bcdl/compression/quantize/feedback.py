"""Error feedback: how the weights that are still free make up for those already rounded."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from math import log
from typing import NamedTuple

import torch
from torch import Tensor

from bcdl.compression.quantize.blocks import Blocks
from bcdl.compression.quantize.curvature import TINY, Curvature, typical

_BLOCK = 128  # columns whose errors are passed on in one product
_STAGES = 8  # twice as many saves a further 0.5%
_STAGE_RANGE = 8  # a stage also ends where the rows' strength has fallen by this factor
_NEGLIGIBLE = 0.01  # of the typical strength


def stages(
    rows: Curvature, prior: Tensor, variances: Tensor, split: bool = True
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Sets of rows, strongest first. With each come the rows' curvatures given the later sets, and
    the gain that says how far they move for the error so far.

    For R = D + LLᵀ that error matters only through Z = LᵀΔ. Free rows F bring its cost down to
    Zᵀ M⁻¹ Z with M = I + L_Fᵀ D_F⁻¹ L_F, by moving -D⁻¹ L M⁻¹ Z.
    """
    count, device = len(variances), variances.device
    sets = [torch.arange(count, device=device)]
    if split:
        strength, order = (rows.diagonal * variances).sort(descending=True)
        # Rows of a stage share one prior, so they must be of like strength.
        fall = (strength[0] / strength.maximum(_NEGLIGIBLE * typical(strength))).log() / log(
            _STAGE_RANGE
        )
        number = (sets[0] * _STAGES / count + fall.nan_to_num(0, 0)).long()
        sets = list(order.split(number.unique_consecutive(return_counts=True)[1].tolist()))
    factor, moves = rows.factor, rows.factor / (rows.rest + prior).clamp(min=TINY)[:, None]
    freedoms = [torch.eye(factor.shape[1], device=device)]
    for stage in reversed(sets):
        freedoms.insert(0, freedoms[0] + factor[stage].T @ moves[stage])
    for stage, (now, later) in zip(sets, pairwise(freedoms), strict=True):
        left = (factor[stage] * torch.linalg.solve(later, factor[stage].T).T).sum(1)
        yield stage, rows.rest[stage] + left.clamp(min=0), torch.linalg.solve(now, moves[stage].T).T


def round_columns(target: Tensor, lower: Tensor, dead: Tensor, limit: int, paths: int) -> Tensor:
    """Whole numbers Q for a target of (groups, rows, columns). With Δ = target - Q, they make
    |Δ·lower|² + Σ 2·dead·|Q|·lower_jj² small.

    Entry j of Δ·lower holds only the columns from j on. So going from the last column to the
    first, each has one value that would make its entry zero, and is rounded from there (Frantar
    et al. 2023). With several `paths`, each row keeps that many of its best roundings so far.
    """
    solve = (
        partial(_greedy, limit=limit)
        if paths == 1
        else partial(_searched, limit=limit, paths=paths)
    )
    return (target - _errors(target, lower, dead, solve)).round_()


def round_blocks(target: Tensor, lower: Tensor, steps: Tensor, grid: Blocks) -> Tensor:
    """The same on a runtime's grid, where each weight has a step of its own."""

    def solve(block: _Block) -> Tensor:
        return _fed_back(block, lambda value, step: grid.nearest(value.div_(step)).mul_(step))

    return ((target - _errors(target, lower, steps, solve)) / steps).round_()


def _errors(
    target: Tensor, lower: Tensor, own: Tensor, solve: Callable[["_Block"], Tensor]
) -> Tensor:
    """Nothing here reads a value on the host, so a GPU never waits."""
    target, own, shares = target.mT.contiguous(), own.mT.contiguous(), lower.mT
    errors, pivots = torch.zeros_like(target), lower.diagonal(0, 1, 2)[:, :, None]
    for start in reversed(range(0, target.shape[1], _BLOCK)):
        part, done = slice(start, start + _BLOCK), slice(start + _BLOCK, None)
        exact, pivot = target[:, part], pivots[:, part]
        wanted = exact + shares[:, part, done] @ errors[:, done] / pivot
        within = shares[:, part, part] / pivot
        errors[:, part] = solve(_Block(exact, wanted, own[:, part], within, pivot.square()))
    return errors.mT


class _Block(NamedTuple):
    """Each has a group on its first axis, and a column on its second."""

    exact: Tensor
    wanted: Tensor  # given the errors of the earlier blocks
    own: Tensor  # each weight's dead zone, or its step
    shares: Tensor  # of this block's errors, that each column makes up for
    curvature: Tensor

    def columns(self) -> Iterator[tuple[Tensor, ...]]:
        return zip(*(reversed(part.split(1, 1)) for part in self), strict=True)


def _greedy(block: _Block, limit: int) -> Tensor:
    def nearest(value: Tensor, dead: Tensor) -> Tensor:
        return value.sub_(value.clamp(-dead, dead)).round_().clamp_(-limit, limit)

    return _fed_back(block, nearest)


def _fed_back(block: _Block, nearest: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    errors = torch.zeros_like(block.exact)
    columns = zip(block.columns(), reversed(errors.split(1, 1)), strict=True)
    for (exact, wanted, own, shares, _), error in columns:
        torch.sub(exact, nearest(torch.baddbmm(wanted, shares, errors), own), out=error)
    return errors


def _searched(block: _Block, limit: int, paths: int) -> Tensor:
    """A beam search. Rounding the other way costs a little now, and may leave the next columns
    nearer to whole numbers."""
    groups, width, rows = block.exact.shape
    errors = block.exact.new_zeros(groups * rows * paths, width)
    costs = block.exact.new_full((groups, rows, paths), torch.inf)
    costs[..., 0] = 0
    first_path = paths * torch.arange(groups * rows, device=errors.device).view(groups, rows, 1)
    down_or_up = torch.arange(2, device=errors.device)
    for number, column in enumerate(block.columns(), 1):
        exact, wanted, dead, shares, curvature = (part.mT for part in column)
        value = (errors.view(groups, -1, width) @ shares).view_as(costs) + wanted
        below = (value - value.clamp(-dead, dead)).floor_().clamp_(-limit, limit - 1)
        options = below[..., None] + down_or_up
        added = (
            (value[..., None] - options).square_().addcmul_(dead[..., None], options.abs(), value=2)
        )
        totals = torch.addcmul(costs[..., None], curvature[..., None], added)
        costs, best = totals.flatten(2).topk(paths, largest=False)
        errors = errors.index_select(0, (first_path + best // 2).flatten())
        errors[:, -number] = (exact - options.flatten(2).gather(2, best)).flatten()
    return errors[::paths].view(groups, rows, width).mT

"""Error feedback: how the weights that are still free make up for those already rounded."""

from collections.abc import Iterator
from itertools import pairwise
from math import log

import torch
from torch import Tensor

from bcdl.compression.calibration.sketch import Curvature, typical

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
    factor, moves = rows.factor, rows.factor / (rows.rest + prior).clamp(min=1e-30)[:, None]
    freedoms = [torch.eye(factor.shape[1], device=device)]
    for stage in reversed(sets):
        freedoms.insert(0, freedoms[0] + factor[stage].T @ moves[stage])
    for stage, (now, later) in zip(sets, pairwise(freedoms), strict=True):
        left = (factor[stage] * torch.linalg.solve(later, factor[stage].T).T).sum(1)
        yield stage, rows.rest[stage] + left.clamp(min=0), torch.linalg.solve(now, moves[stage].T).T


def round_columns(target: Tensor, lower: Tensor, dead: Tensor, limit: int) -> Tensor:
    """Rounds (groups, rows, columns) from the last column to the first, for the cost |Δ·lower|².

    Entry j of Δ·lower holds only columns from j on, so each column has one value that makes its
    entry zero. That value moves towards zero by `dead`, and is rounded (Frantar et al. 2023).
    """
    target, dead, shares = target.mT.contiguous(), dead.mT.contiguous(), lower.mT
    errors, pivots = torch.zeros_like(target), lower.diagonal(0, 1, 2)[:, :, None]
    for start in reversed(range(0, target.shape[1], _BLOCK)):
        block, done = slice(start, start + _BLOCK), slice(start + _BLOCK, None)
        wanted = target[:, block] + shares[:, block, done] @ errors[:, done] / pivots[:, block]
        near, near_shares = errors[:, block], shares[:, block, block] / pivots[:, block]
        parts = (wanted, near_shares, -dead[:, block], dead[:, block], target[:, block], near)
        for value, share, low, high, exact, error in zip(
            *(reversed(part.split(1, 1)) for part in parts), strict=True
        ):
            value = torch.baddbmm(value, share, near)
            value.sub_(value.clamp(low, high)).round_().clamp_(-limit, limit)
            torch.sub(exact, value, out=error)
    return (target - errors).round_().mT

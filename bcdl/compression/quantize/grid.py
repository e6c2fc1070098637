"""The grid that weights are rounded to: whole numbers within a limit, times a storable step."""

import torch
from torch import Tensor

from bcdl.capture.calls import as_array
from bcdl.compression.quantize.curvature import TINY
from bcdl.graph.steps import snap

MOST_BIAS_LEVELS = 2**38  # that the coder takes; outputs in unlike units share one step


def row_steps(weight: Tensor, wanted: Tensor, limit: int) -> Tensor:
    """Where ±limit of the wanted step would not span its row, it is the wider step
    of least squared error, which at few bits clips the largest weights."""
    spanning = weight.abs().amax(1) / limit
    if (spanning > wanted).any():
        factors = 2 ** torch.arange(0.125, -4, -0.25, device=weight.device)
        tried = (factors[:, None] * spanning).maximum(wanted).clamp(min=TINY)
        misses = [
            ((weight / step).round_().clamp_(-limit, limit) * step - weight).square().sum(1)
            for step in tried[:, :, None]
        ]
        wanted = tried.gather(0, torch.stack(misses).argmin(0, keepdim=True))[0]
    return torch.from_numpy(snap(as_array(wanted.clamp(TINY, 1 / TINY)))).to(weight.device)

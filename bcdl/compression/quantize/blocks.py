"""Grids with a step for each run of 32 weights, which llama.cpp computes with."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from bcdl.export.gguf.blocks import BLOCK, IQ4_NL, Q8_0_LIMIT

_STEPS = 2.0**-21, 2.0**15  # within these, every step that a file stores is exact in float16
_FACTORS = 2 ** (torch.arange(-1, 2) / 8)  # on the step that puts a block's peak on the last level
_CACHED = 1 << 17  # weights that are tried at a time


@dataclass(frozen=True)
class Blocks:
    """Values are among the `levels`, or without those, whole numbers within ±127."""

    levels: tuple[int, ...] = ()

    def nearest(self, values: Tensor) -> Tensor:
        if not self.levels:
            return values.round().clamp_(-Q8_0_LIMIT, Q8_0_LIMIT)
        # Between whole numbers, every midpoint is a multiple of a half.
        halves = values.add(Q8_0_LIMIT).mul_(2).clamp_(0, 4 * Q8_0_LIMIT)
        return _by_half(self.levels, values.device).take(halves.long())

    def steps(self, weight: Tensor, wanted: Tensor, costs: Tensor) -> Tensor:
        """Of shape (rows, blocks). Whole numbers take each row's `wanted` step, where that spans
        the block. Levels take the step of least squared error, by each column's cost."""
        blocks = weight.unflatten(1, (-1, BLOCK))
        if not self.levels:
            spanning = _storable(blocks.abs().amax(2) / Q8_0_LIMIT, up=True)
            return spanning.maximum(_storable(wanted)[:, None])
        rows = 1 + _CACHED // weight.shape[1] if weight.is_cpu else len(weight)
        return torch.cat([self._best(part, costs.view(-1, BLOCK)) for part in blocks.split(rows)])

    def _best(self, blocks: Tensor, costs: Tensor) -> Tensor:
        """The levels are lopsided, so a negative step gives another grid."""
        peak = blocks.gather(2, blocks.abs().argmax(2, keepdim=True))
        ends = self.levels[0], self.levels[-1]
        tried = torch.stack([_storable(peak * f / end) for end in ends for f in _FACTORS.tolist()])
        misses = [
            self.nearest(blocks / step).mul_(step).sub_(blocks).square_().mul_(costs).sum(2)
            for step in tried
        ]
        return tried[..., 0].gather(0, torch.stack(misses).argmin(0, keepdim=True))[0]


FOUR_BITS, EIGHT_BITS = Blocks(IQ4_NL), Blocks()


@cache
def _by_half(levels: tuple[int, ...], device: torch.device) -> Tensor:
    middles = torch.arange(4 * Q8_0_LIMIT + 1) / 2 - Q8_0_LIMIT + 0.25
    known = torch.tensor(levels, dtype=torch.float32)
    return known[(middles[:, None] - known).abs().argmin(1)].to(device)


def _storable(steps: Tensor, up: bool = False) -> Tensor:
    fraction, exponent = torch.frexp(steps.abs().clamp_(*_STEPS))
    sixteenths = (16 * fraction).ceil() if up else (16 * fraction).round()
    return torch.ldexp(sixteenths / 16, exponent).copysign_(steps)

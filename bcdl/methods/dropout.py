"""What the fixed-rate dropouts share: the rate, and a cheap Bernoulli mask."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from bcdl.errors import require
from bcdl.methods.base import NoisyLayer
from bcdl.methods.products import Plain

_LEVELS = 1 << 16


class FixedRateLayer(NoisyLayer):
    """`p` is the probability of dropping. Nothing about the noise is learned."""

    first_layer: ClassVar[dict[str, Any]] = {"p": 0.2}

    def __init__(self, layer: Plain, p: float = 0.5) -> None:
        super().__init__(layer)
        require(
            isinstance(p, int | float) and 0 <= p < 1,
            f"p is the probability of dropping, so it must be at least 0 and below 1, not {p!r}.",
        )
        self.p = p

    @property
    def alpha(self) -> float:
        """The variance of mask / (1 - p), whose mean is 1."""
        return self.p / (1 - self.p)

    def output_for(self, noisy: Tensor) -> Tensor:
        if noisy.is_cpu and noisy.dim() == 4 and self.product.spatial_axes == 2:
            # Arithmetic forgets the layout of a single channel.
            noisy = noisy.to(memory_format=torch.channels_last)
        return self.product(noisy, self.weight, self.bias)


def keep_mask(x: Tensor, p: float) -> Tensor:
    """A new tensor like `x`: 0 with probability `p`, and else 1.

    On a CPU each 64-bit draw makes four decisions, which is several times faster than `bernoulli`,
    and rounds `p` to a multiple of 2^-16.
    """
    if not x.is_cpu or torch.compiler.is_compiling():
        return (torch.rand_like(x, dtype=torch.float32) >= p).to(x.dtype)
    words = x.new_empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(1 << 63), None)
    levels = words.view(torch.int16)[: x.numel()].view(x.shape)
    return levels.float().ge_(round(p * _LEVELS) - _LEVELS // 2).to(x.dtype)

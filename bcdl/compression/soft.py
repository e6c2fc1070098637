"""Integer weights that can be trained, and the price of their size."""

from math import log2
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bcdl.capture.calls import as_array
from bcdl.graph.limits import MAX_MAGNITUDE
from bcdl.graph.steps import snap
from bcdl.graph.weights import Array, FloatWeights, Weights, along_channels

_KNEE = 0.3  # the rate of a weight is log(1 + |q| / _KNEE)
_NOISY_FROM = 0.25  # a smaller |q| is on its way to zero, and is left in peace
_WIDTH_PRICE = 0.3  # that rate overstates what a wider step saves in the file
_SIGN_AND_SIZE_BITS, _TYPICAL_BITS = 2, 6  # of a nonzero: without its place, and with it
_DENSITIES = (1e-3, 0.5)  # beyond these, a place gets no dearer and no cheaper
_FRESH_SHARE = 16  # one in so many of a row's random numbers is new


class SoftWeights(nn.Module):
    """The weight is q * step. While soft, uniform noise imitates rounding, and its width, which
    becomes the next step, is learned. Once hard, q is rounded and its gradient passes through."""

    step: Tensor
    price: Tensor
    bias_step: Tensor

    def __init__(
        self,
        old: Weights,
        hard: bool,
        price: float,
        limit: int,
        lookup: bool = False,
        use_price: float = 0.0,
    ) -> None:
        """A nonzero costs `price` for its bits, and `use_price` for its multiply-adds."""
        super().__init__()
        self.hard, self.limit, self.lookup = hard, limit, lookup
        step, bias_step = (
            (snap(old.step), snap(old.bias_step)) if hard else (old.step, old.bias_step)
        )
        step = along_channels(step, old.values.ndim)
        self.q = nn.Parameter(_tensor(old.real / step))
        self.bias = nn.Parameter(_tensor(old.bias / bias_step))
        # The rows of a table that the data never reads could not object to a wider step.
        self.log_width = nn.Parameter(torch.zeros(()), requires_grad=not (hard or lookup))
        self.register_buffer("step", _tensor(step))
        self.register_buffer("bias_step", _tensor(bias_step))
        cost = _relative_cost(old.values)
        self.register_buffer("price", _tensor(price * cost + use_price))
        # A doubled step saves a bit of each nonzero, whatever its place costs.
        nonzero = np.abs(old.values) > 0.5
        self.width_price = _WIDTH_PRICE / np.average(cost, weights=nonzero + 1e-6)

    def forward(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias."""
        q = _Priced.apply(self.q, self.log_width, self)
        bias = self.bias + (self.bias.round() - self.bias).detach() if self.hard else self.bias
        return q * self.step, bias * self.bias_step

    def soft_size(self) -> Tensor:
        """Rows times columns, each counted less as it nears zero, times the kernel's size."""
        power = self.q.square().reshape(*self.q.shape[:2], -1).sum(2)
        size: Any = self.q[0, 0].numel()
        for axis in (0, 1):
            norms = (power.sum(axis) + 1e-6).sqrt()
            size = size * (2 * norms / (norms + norms.detach().mean())).sum()
        return size

    def weights(self) -> Weights:
        width = self.log_width.exp()
        return FloatWeights(
            as_array((self.q / width).clamp(-self.limit, self.limit)),
            as_array(self.step * width).ravel(),
            as_array(self.bias * self.bias_step),
            (self.bias_step * width).item(),
        )


class _Priced(torch.autograd.Function):
    """q as the net sees it, in steps of `width`. The slopes of its price join the gradients."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, log_width: Tensor, layer: SoftWeights) -> Tensor:
        width, size = log_width.exp(), q.abs()
        blur = None
        if not layer.hard:  # a mask of floats takes half the time of one of booleans
            blur = torch.gt(size, _NOISY_FROM * width, out=torch.empty_like(q))
            blur *= _uniform_like(q, width)
        seen = q.round() if blur is None else q + blur
        if layer.limit < MAX_MAGNITUDE:
            edge = layer.limit * width
            seen = seen.clamp(-edge, edge)
            blur = None if blur is None else torch.where(seen.abs() < edge, blur, seen)
        ctx.save_for_backward(q, q.sign().mul_(layer.price).div_(size.add_(_KNEE * width)), blur)
        ctx.width_price, ctx.lookup = layer.width_price, layer.lookup
        return seen

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        q, slope, blur = ctx.saved_tensors
        if ctx.lookup:  # a row that the data never reads has had no chance to earn its bits
            slope = slope * grad.any(1, keepdim=True)
        # A wider step blurs more, and makes every weight cheaper.
        widening = None if blur is None else _dot(grad, blur) - ctx.width_price * _dot(slope, q)
        return grad + slope, widening, None


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return a.flatten() @ b.flatten()


def _relative_cost(q: Array) -> Array:
    """What a nonzero costs here, against a typical one. As in the file, that is more in a sparse
    row or column, and more in a layer of large integers."""
    sizes = np.abs(q).reshape(len(q), -1)
    nonzero = sizes > 0.5
    overall = (nonzero.sum() + 1) / (nonzero.size + 2)
    rows, columns = ((nonzero.sum(a) + 1) / (nonzero.shape[a] + 1 / overall) for a in (1, 0))
    density = np.multiply.outer(rows / overall, columns, dtype=np.float32).clip(*_DENSITIES)
    mean_size = (sizes.sum(where=nonzero) + 1) / (nonzero.sum() + 1)
    bits = np.log2(1 / density - 1) + (_SIGN_AND_SIZE_BITS + log2(mean_size))
    return (bits / _TYPICAL_BITS).reshape(q.shape)


def _uniform_like(q: Tensor, width: Tensor) -> Tensor:
    """Noise within ±width/2. Rows read overlapping windows of one stream, as drawing is slow."""
    row = q[0].numel()
    shift = row // _FRESH_SHARE + 1
    stream = (torch.rand(row + shift * len(q), device=q.device) - 0.5) * width
    return stream.as_strided(q.shape, (shift, *q.stride()[1:]))


def _tensor(values: Any) -> Tensor:
    return torch.tensor(np.ascontiguousarray(values).reshape(np.shape(values)), dtype=torch.float32)

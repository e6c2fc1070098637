"""KL(posterior || prior) for Gaussian posteriors, summed, with gradients in closed form.

A backward pass that is itself recorded, for a second derivative, recomputes what forward saved.
A compiler gets the formulas alone.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bcdl.methods.products import widened

_K1, _K2, _K3 = 0.63576, 1.87320, 1.48695
_EPSILON = 1e-8  # keeps log alpha finite where a mean is exactly 0


def log_alpha(mean: Tensor, log_var: Tensor) -> Tensor:
    """The log of the noise-to-signal ratio, variance / mean²."""
    return log_var - (widened(mean).square() + _EPSILON).log()


def kl_standard_normal(mean: Tensor, log_var: Tensor, *more: Tensor) -> Tensor:
    """sum (variance + mean² - 1 - log variance) / 2. `more` are further such pairs."""
    pairs = [widened(moment) for moment in (mean, log_var, *more)]
    if torch.compiler.is_compiling():
        return _standard_normal(pairs, [log_var.exp() for log_var in pairs[1::2]])
    return _StandardNormal.apply(*pairs)


def kl_log_uniform(mean: Tensor, log_var: Tensor) -> Tensor:
    """sum k1 - k1 sigmoid(k2 + k3 log alpha) + softplus(-log alpha) / 2.

    Molchanov's fit for the prior p(w) ∝ 1 / |w|. It is never negative, and falls as alpha grows.
    """
    mean, log_var = widened(mean), widened(log_var)
    if torch.compiler.is_compiling():
        return _log_uniform(*_log_uniform_parts(mean, log_var)[1:])
    return _LogUniform.apply(mean, log_var)


def _standard_normal(pairs: Sequence[Tensor], variances: Sequence[Tensor]) -> Tensor:
    sums = [
        (variance - log_var).addcmul_(mean, mean).sum()
        for mean, log_var, variance in zip(pairs[::2], pairs[1::2], variances, strict=True)
    ]
    return (reduce(torch.add, sums) - sum(mean.numel() for mean in pairs[::2])) / 2


class _StandardNormal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *pairs: Tensor) -> Tensor:
        variances = [log_var.exp() for log_var in pairs[1::2]]
        ctx.save_for_backward(*pairs, *variances)
        return _standard_normal(pairs, variances)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        saved, half, count = ctx.saved_tensors, grad / 2, len(ctx.needs_input_grad)
        pairs, variances = saved[:count], saved[count:]
        if torch.is_grad_enabled():
            variances = [log_var.exp() for log_var in pairs[1::2]]
        slopes: list[Tensor] = []
        for mean, variance in zip(pairs[::2], variances, strict=True):
            slopes += mean * grad, (variance * half).sub_(half)
        return tuple(slopes)


def _log_uniform_parts(mean: Tensor, log_var: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    power = (mean * mean).add_(_EPSILON)
    signal = power.log().sub_(log_var)  # -log alpha
    return power, signal, (signal * _K3).sub_(_K2).sigmoid_()


def _log_uniform(signal: Tensor, fit: Tensor) -> Tensor:
    return F.softplus(signal).add_(fit, alpha=2 * _K1).sum() / 2


class _LogUniform(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mean: Tensor, log_var: Tensor) -> Tensor:
        power, signal, fit = _log_uniform_parts(mean, log_var)
        ctx.save_for_backward(mean, log_var, power, signal, fit)
        return _log_uniform(signal, fit)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_var, *parts = ctx.saved_tensors
        power, signal, fit = _log_uniform_parts(mean, log_var) if torch.is_grad_enabled() else parts
        twice_slope = signal.sigmoid().addcmul(fit, 1 - fit, value=2 * _K1 * _K3).mul_(grad)
        return (twice_slope * mean).div_(power), twice_slope * -0.5

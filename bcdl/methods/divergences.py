"""KL(posterior || prior) for Gaussian posteriors, summed, with gradients in closed form.

Any number of tensors are laid end to end, so that a whole net takes as few operations as a layer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bcdl.methods.gaussian import quick_exp
from bcdl.methods.products import widened
from bcdl.torch_internals import flatten_tensors, unflatten_tensors

_K1, _K2, _K3 = 0.63576, 1.87320, 1.48695
_EPSILON = 1e-8  # keeps log alpha finite where a mean is exactly 0

# Takes means and log-variances. Gives twice the KL, its slope in each mean, and twice its slope in
# each log-variance.
_Formula = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


def log_alpha(mean: Tensor, log_var: Tensor) -> Tensor:
    """The log of the noise-to-signal ratio, variance / mean²."""
    return log_var - (widened(mean).square() + _EPSILON).log()


def kl_standard_normal(mean: Tensor, log_var: Tensor, *more: Tensor) -> Tensor:
    """sum (variance + mean² - 1 - log variance) / 2. `more` are further such pairs."""
    return _summed(_standard_normal, (mean, log_var, *more))


def kl_log_uniform(mean: Tensor, log_var: Tensor, *more: Tensor) -> Tensor:
    """sum k1 - k1 sigmoid(k2 + k3 log alpha) + softplus(-log alpha) / 2.

    Molchanov's fit for the prior p(w) ∝ 1 / |w|. It is never negative, and falls as alpha grows.
    """
    return _summed(_log_uniform, (mean, log_var, *more))


def _standard_normal(mean: Tensor, log_var: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    excess = quick_exp(log_var) - 1
    return (excess - log_var).addcmul_(mean, mean).sum(), mean, excess


def _log_uniform(mean: Tensor, log_var: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    power = (mean * mean).add_(_EPSILON)
    signal = power.log().sub_(log_var)  # -log alpha
    fit = (signal * _K3).sub_(_K2).sigmoid_()
    slope = signal.sigmoid().addcmul(fit, 1 - fit, value=2 * _K1 * _K3)
    return F.softplus(signal).add_(fit, alpha=2 * _K1).sum(), (slope * mean).div_(power), -slope


def _summed(formula: _Formula, moments: Sequence[Tensor]) -> Tensor:
    pairs: list[Tensor] = []
    for pair in zip(moments[::2], moments[1::2], strict=True):
        alike = pair if pair[0].shape == pair[1].shape else torch.broadcast_tensors(*pair)
        pairs += [widened(tensor) for tensor in alike]
    if torch.compiler.is_compiling():  # it finds the gradient, and fuses it
        return torch.stack([twice for twice, *_ in map(formula, pairs[::2], pairs[1::2])]).sum() / 2
    return _Summed.apply(formula, *pairs)


def _end_to_end(pairs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return flatten_tensors(pairs[::2]), flatten_tensors(pairs[1::2])


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: _Formula, *pairs: Tensor) -> Tensor:
        twice, *slopes = formula(*_end_to_end(pairs))
        ctx.formula = formula
        ctx.save_for_backward(*slopes, *pairs)
        return twice / 2

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        to_mean, to_log_var, *pairs = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs slopes that autograd has recorded
            _, to_mean, to_log_var = ctx.formula(*_end_to_end(pairs))
        grads: list[Any] = [None, *pairs]
        grads[1::2] = unflatten_tensors(to_mean * grad, pairs[::2])
        grads[2::2] = unflatten_tensors(to_log_var * (grad / 2), pairs[1::2])
        return tuple(grads)

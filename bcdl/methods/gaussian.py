"""Sampling a Gaussian pre-activation, at little more than the cost of its two products.

The backward passes are written by hand, from what forward saved. Autograd knows nothing of how
those tensors depend on the inputs, so a backward pass that is itself recorded recomputes them.
"""

from math import e, log2, prod
from typing import Any

import torch
from torch import Tensor

from bcdl.methods.products import Product, fast_linear, widened

_MIN_VARIANCE = 1e-12  # the root has no gradient at 0, which an all-zero input reaches
_FRESH_SHARE = 16


def noise_like(x: Tensor) -> Tensor:
    """Standard normal noise, to be read and never written.

    Drawing is slow on a CPU, so there the examples of a batch read overlapping windows of one
    stream. They depend on each other, though no unit meets the same number twice. Within an example
    the noise is independent and normal, so its expected loss and gradient are unchanged.
    """
    if not x.is_cpu or x.dim() < 2 or not x.numel() or torch.compiler.is_compiling():
        return torch.randn_like(x)
    size = prod(x.shape[1:])
    shift = size // _FRESH_SHARE + 1
    stream = torch.randn(size + shift * (x.shape[0] - 1), dtype=x.dtype)
    # One example laid out as in `x`, so that channels-last stays channels-last.
    strides = (1,) if x.dim() == 2 else torch.empty_like(x[0]).stride()
    return stream.as_strided(x.shape, (shift, *strides))


def quick_exp(x: Tensor) -> Tensor:
    """On AMD, torch's `exp` takes four times as long as its `exp2`."""
    return (x * log2(e)).exp2_() if x.dtype == torch.float32 else x.exp()


def gaussian_product(
    product: Product,
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    bias: Tensor | None = None,
    bias_variance: Tensor | None = None,
    *,
    logs: bool = False,
) -> Tensor:
    """A layer's output for independent Gaussian weights, drawn afresh for each example.

    That output is itself Gaussian, N(x mean + bias, x² variance + bias_variance), so it is drawn
    directly: the local reparameterisation. With `logs`, both variances are given as their logs.
    """
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    compiling = torch.compiler.is_compiling()
    if x.dim() == 2 and not product.spatial_axes and dtype.itemsize >= 4 and not compiling:
        return _Dense.apply(x, mean, variance, bias, bias_variance, logs)
    if logs:
        variance, bias_variance = _exps(variance, bias_variance)
    if dtype == torch.float16 or compiling:
        # The plain formula: x² overflows float16 from 256, and a compiler does its own fusing.
        centre = product(x, mean, bias)
        with torch.autocast(device, enabled=False):
            shift = None if bias_variance is None else widened(bias_variance)
            std = _std(product(widened(x).square(), widened(variance), shift))
        return torch.addcmul(centre, std, noise_like(std)).to(centre.dtype)
    return _Draw.apply(product(x, mean, bias), product(_Square.apply(x), variance, bias_variance))


def _exps(log_var: Tensor, bias_log_var: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return quick_exp(log_var), None if bias_log_var is None else bias_log_var.exp()


def _std(variance: Tensor) -> Tensor:
    return widened(variance).clamp_min(_MIN_VARIANCE).sqrt_()


def _recorded(slope: Tensor, variance: Tensor) -> Tensor:
    """The same slope, which autograd now knows to fall as 1 / sqrt(variance)."""
    std = _std(variance)
    return slope * (std.detach() / std)


class _Dense(torch.autograd.Function):
    """`gaussian_product` of matrices as one node, whose temporaries can be overwritten."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        mean: Tensor,
        variance: Tensor,
        bias: Tensor | None,
        bias_variance: Tensor | None,
        logs: bool,
    ) -> Tensor:
        squares, given = x * x, (variance, bias_variance)
        variances = _exps(*given) if logs else given
        std = fast_linear(squares, *variances).clamp_min_(_MIN_VARIANCE).sqrt_()
        noise = noise_like(std)
        out = fast_linear(x, mean, bias).addcmul_(std, noise)
        slope = torch.div(noise, std.add_(std), out=std)  # of the output, in its variance
        ctx.logs = logs
        ctx.save_for_backward(x, squares, mean, slope, *variances, *given)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, squares, mean, slope, variance, bias_variance, *given = ctx.saved_tensors
        if torch.is_grad_enabled():
            squares = x * x
            variance, bias_variance = _exps(*given) if ctx.logs else given
            slope = _recorded(slope, fast_linear(squares, variance, bias_variance))
        spread, needed = grad * slope, ctx.needs_input_grad
        to_x = to_bias_variance = None
        if needed[0]:
            to_x = fast_linear(grad, mean.T).addcmul_(fast_linear(spread, variance.T), x, value=2)
        to_variance = fast_linear(spread.T, squares.T)
        if needed[4]:
            to_bias_variance = spread.sum(0).mul_(bias_variance) if ctx.logs else spread.sum(0)
        return (
            to_x,
            fast_linear(grad.T, x.T),
            to_variance.mul_(variance) if ctx.logs else to_variance,
            grad.sum(0) if needed[3] else None,
            to_bias_variance,
            None,
        )


class _Square(torch.autograd.Function):
    """x², whose gradient takes one pass where autograd's takes three."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return torch.mul(x, x, out=torch.empty_like(x))  # x * x forgets one channel's layout

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return torch.addcmul(x.new_zeros(()), grad, x, value=2)


class _Draw(torch.autograd.Function):
    """mean + sqrt(variance) eps, whose slope in the variance is eps / (2 sqrt(variance))."""

    @staticmethod
    def forward(ctx: Any, mean: Tensor, variance: Tensor) -> Tensor:
        std = _std(variance)
        noise = noise_like(std)
        out = torch.addcmul(mean, std, noise).to(mean.dtype)
        ctx.save_for_backward(torch.div(noise, std, out=std), variance)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        ratio, variance = ctx.saved_tensors
        if torch.is_grad_enabled():
            ratio = _recorded(ratio, variance)
        return grad, torch.addcmul(ratio.new_zeros(()), ratio, grad, value=0.5)

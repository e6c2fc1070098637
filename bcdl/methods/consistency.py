"""Whether a method trains the net that it says it does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bcdl.errors import BcdlError, require
from bcdl.methods.base import NoisyLayer, is_log_variance

_CALLS, _BATCH = 250, 40
_STANDARD_ERRORS = 5.5  # of some thousand comparisons, none is so far out by chance
# All sizes differ, so that a swapped axis cannot pass.
_LAYERS: tuple[tuple[Callable[[bool], Any], tuple[int, ...]], ...] = (
    (lambda bias: nn.Linear(3, 7, bias), (3,)),
    (lambda bias: nn.Conv1d(3, 7, 2, stride=2, padding=1, bias=bias), (3, 5)),
    (lambda bias: nn.Conv2d(3, 7, (2, 5), bias=bias), (3, 4, 6)),
    (lambda bias: nn.Conv2d(6, 4, (2, 5), groups=2, bias=bias), (6, 3, 7)),
)


def check_method(method: type[NoisyLayer], **options: Any) -> None:
    """Raises a `BcdlError` that names the first way in which a method breaks `NoisyLayer`'s
    contract. Above all, its samples must have the mean and variance that its posterior gives.

    Args:
        method: A subclass of `NoisyLayer`.
        options: The method's own, as `convert` takes them.
    """
    require(
        isinstance(method, type) and issubclass(method, NoisyLayer),
        f"Pass check_method a subclass of bcdl.NoisyLayer, not {method!r}.",
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        for build, shape in _LAYERS:
            for bias in (True, False):
                plain = build(bias)
                try:
                    _check(_scattered(method(plain, **options)), torch.randn(1, *shape))
                except BcdlError as error:
                    raise BcdlError(f"{method.__name__} on {plain}: {error}") from error


@torch.no_grad()
def _scattered(layer: NoisyLayer) -> NoisyLayer:
    """At its start, a layer's noise is often too small to show a mistake, and alike everywhere."""
    for name, parameter in layer.named_parameters():
        if is_log_variance(name):
            parameter.uniform_(-3, -1)
        else:
            parameter.add_(torch.empty_like(parameter).uniform_(-0.5, 0.5))
    return layer


def _check(layer: NoisyLayer, x: Tensor) -> None:
    rows, columns = layer.weight.shape[:2]
    for name, parameter in layer.named_parameters():
        require(parameter.dim(), f"{name} has no axis. Give it the shape (1,).")
        sides = zip(
            parameter.shape, ([rows], [columns, columns * layer.product.groups]), strict=False
        )
        require(
            all(side in (1, *fits) for side, fits in sides),
            f"{name} has shape {tuple(parameter.shape)}. Its first axis must be the outputs or 1, "
            "and its second the inputs or 1, or dead units cannot be set aside.",
        )
    divergence = layer.kl()
    require(
        isinstance(divergence, Tensor) and divergence.shape == () and divergence.isfinite(),
        "kl must give one finite number, as a tensor.",
    )
    require(divergence.requires_grad or not divergence, "kl has no gradient, so it does nothing.")
    (layer(x).sum() + divergence).backward()
    for name, parameter in layer.named_parameters():
        learns = parameter.grad is not None and parameter.grad.isfinite().all()
        require(learns or not parameter.requires_grad, f"{name} gets no finite gradient.")

    with torch.no_grad():
        posterior = layer.posterior()
        if posterior.score is not None:
            shape, whole = posterior.score.shape, posterior.mean.shape
            pairs = zip(shape[::-1], whole[::-1], strict=False)
            require(
                len(shape) <= len(whole) and all(side in (1, full) for side, full in pairs),
                f"a score of shape {tuple(shape)} does not broadcast to the weight.",
            )
        mean = layer.product(x, posterior.mean, posterior.bias)
        _compare("mean", _samples(layer, x), mean)
        if posterior.variance is not None and layer.bias is None:
            # With one input at 1 and the rest at 0, each output is a single weight.
            x = torch.zeros_like(x)
            x[(0, -1, *[side // 2 for side in x.shape[2:]])] = 1
            squares = (_samples(layer, x) - layer.product(x, posterior.mean)).square()
            _compare("variance", squares, layer.product(x, posterior.variance))
        layer.constrain()
        layer.draw(0.01)


def _samples(layer: NoisyLayer, x: Tensor) -> Tensor:
    """Over many calls too, as a method may draw once for a whole batch."""
    batch = x.expand(_BATCH, *x.shape[1:]).contiguous()
    return torch.stack([layer(batch) for _ in range(_CALLS)]).double()


def _compare(moment: str, samples: Tensor, expected: Tensor) -> None:
    calls = samples.mean(1)
    found, allowed = calls.mean(0), _STANDARD_ERRORS * calls.std(0) / len(calls) ** 0.5 + 1e-5
    worst = ((found - expected[0]).abs() - allowed).flatten().argmax()
    ours, theirs = (each.flatten()[worst].item() for each in (found, expected))
    require(
        abs(ours - theirs) <= allowed.flatten()[worst],
        f"an output of `sample` has the {moment} {ours:.4g}, but `posterior` implies {theirs:.4g}.",
    )

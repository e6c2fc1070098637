"""The contract that every method fulfils."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from bcdl.methods.products import Plain, Product, is_transposed_linear, spread, taken


@dataclass(frozen=True)
class Posterior:
    """What a trained layer believes about its weights.

    Args:
        mean: The weight that evaluation and compression use.
        bias: The bias that they use, if the layer has one.
        variance: Of each weight. It sets the step of rounding.
        score: Broadcasts to the weight, which is pruned where this reaches a threshold.
        bias_score: The same for the bias, where a group takes that in.
    """

    mean: Tensor
    bias: Tensor | None
    variance: Tensor | None = None
    score: Tensor | None = None
    bias_score: Tensor | None = None


class NoisyLayer(nn.Module):
    """Wraps one Linear or Conv, whose weight and bias become the means.

    A method writes `sample`, and where needed `posterior`, `kl` and `constrain`. Evaluation always
    uses `posterior`, as compression does, so the two cannot drift apart.

    Every parameter lines up with the weight: its first axis is the outputs or 1, and its second,
    if it has one, the inputs or 1. That is what lets training set dead units aside. A parameter
    with "log_var" or "log_alpha" in its name learns at the variances' rate, and any other with
    "scale" in its name at the scales' rate.

    Args:
        layer: The Linear, Conv1d or Conv2d to wrap. A subclass takes its options after it.
    """

    score_name: ClassVar[str] = "score"  # what the report calls it
    threshold: ClassVar[float] = 3.0  # the score from which a weight counts as dead
    warmup_epochs: ClassVar[float] = 1.0  # how long the KL usually takes to reach its weight
    first_layer: ClassVar[dict[str, Any]] = {}  # options that differ on the net's first layer

    settles_at = 0.0  # the share of the run that early stopping must wait for
    is_last = False  # whether the net calls no Linear or Conv after it; `convert` sets it
    _was_frozen = False

    def __init__(self, layer: Plain) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.product = Product.of(layer)
        self.steps = 0  # optimiser steps so far
        self.total_steps = 1  # the length of the run; `convert` sets it
        self.live: tuple[Tensor, Tensor, int] | None = None  # set while dead units are aside
        self.stand_for(layer)

    def stand_for(self, layer: nn.Module) -> None:
        """Makes it the layer that `frozen` gives back."""
        own = [mean for mean in (layer.weight, layer.bias) if isinstance(mean, Tensor)]
        hollow = {id(mean): nn.Parameter(mean.detach().to("meta")) for mean in own}
        self._plain = (copy.deepcopy(layer, hollow),)  # in a tuple, so that it is no child

    def sample(self, x: Tensor) -> Tensor:
        """One noisy output."""
        raise NotImplementedError

    def posterior(self) -> Posterior:
        """The means, and any variances and pruning scores."""
        return Posterior(self.weight, self.bias)

    def kl(self) -> Tensor:
        """KL(posterior || prior), summed over the layer. Never its negative."""
        return self.weight.new_zeros(())

    @classmethod
    def joint_kl(cls, layers: Sequence[Self]) -> Tensor:
        """The sum of these layers' `kl`, which a method may find in fewer operations."""
        return torch.stack([layer.kl() for layer in layers]).sum()

    def constrain(self) -> None:
        """Runs after each optimiser step, without gradients."""

    def draw(self, std: float) -> None:
        """Draws fresh initial values with this spread, for training from scratch."""
        nn.init.normal_(self.weight, 0, std)
        if self.bias is not None:
            nn.init.normal_(self.bias, 0, std)

    @classmethod
    def adapt(cls, model: nn.Module, layers: dict[str, "NoisyLayer"]) -> None:
        """Runs once, after conversion, for what depends on the whole net. `layers` are in order."""

    def hold(self) -> None:
        """Stops the method on a layer whose weight is frozen, until that is unfrozen."""
        self._was_frozen = True
        for parameter in self.parameters():
            if parameter is not self.bias:
                parameter.requires_grad_(False)

    @property
    def held(self) -> bool:
        """Whether the layer adds no noise and no KL, and is never pruned."""
        return self._was_frozen and not self.weight.requires_grad

    def unless_held(self, posterior: Posterior) -> Posterior:
        """A held layer has learned no variances and no scores, so it gives its means alone."""
        return Posterior(posterior.mean, posterior.bias) if self.held else posterior

    @property
    def progress(self) -> float:
        """How far training has come, from 0 to 1."""
        return min(1.0, self.steps / self.total_steps)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.held:
            posterior = self.posterior()
            return self.product(x, posterior.mean, posterior.bias)
        if not (x.is_cpu and x.dim() == 4 and self.product.spatial_axes == 2):
            return self._sample_live(x)
        # Channels last is far faster on a CPU. A caller with another layout may `view` the result.
        if x.stride(1) == 1:
            return self._sample_live(x).contiguous(memory_format=torch.channels_last)
        return self._sample_live(x.to(memory_format=torch.channels_last)).contiguous()

    def _sample_live(self, x: Tensor) -> Tensor:
        if self.live is None:
            return self.sample(x)
        rows, columns, outputs = self.live
        axis = x.dim() - 1 - self.product.spatial_axes
        if columns.numel() < x.shape[axis]:
            x = taken(x, axis, columns)
        y = self.sample(x)
        return spread(y, axis, rows, outputs) if rows.numel() < outputs else y

    def frozen(self) -> nn.Module:
        """A plain layer that gives what evaluation gives."""
        posterior, plain = self.posterior(), copy.deepcopy(self._plain[0])
        mean = posterior.mean.T.contiguous() if is_transposed_linear(plain) else posterior.mean
        plain.weight = nn.Parameter(mean.detach().clone(), self.weight.requires_grad)
        if posterior.bias is not None:
            learns = (self.weight if self.bias is None else self.bias).requires_grad
            plain.bias = nn.Parameter(posterior.bias.detach().clone(), learns)
        return plain.to(self.weight.device)  # with any tensor that the user attached to it

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.steps)

    def set_extra_state(self, state: Tensor) -> None:
        self.steps = int(state)

    def extra_repr(self) -> str:
        return repr(self._plain[0])


def is_log_variance(name: str) -> bool:
    """Of a noisy layer's parameter."""
    return "log_var" in name or "log_alpha" in name


def total_kl(layers: Iterable[NoisyLayer]) -> Tensor:
    layers = list(layers)
    kinds: dict[type[NoisyLayer], list[NoisyLayer]] = {}
    for layer in layers:
        if not layer.held:
            kinds.setdefault(type(layer), []).append(layer)
    terms = [kind.joint_kl(alike) for kind, alike in kinds.items()]
    return reduce(torch.add, terms) if terms else layers[0].weight.new_zeros(())

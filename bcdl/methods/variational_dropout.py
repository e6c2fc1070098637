"""Variational dropout (Kingma, Salimans and Welling 2015): Gaussian dropout that learns its rate.

A weight is theta * N(1, alpha), under a log-uniform prior. Type A draws the factor once for each
input, so the weights that read it move together. Type B gives each weight its own, and samples the
pre-activation that results.
"""

from math import log

import torch
from torch import Tensor, nn

from bcdl.errors import require
from bcdl.methods.base import NoisyLayer, Posterior
from bcdl.methods.gaussian import gaussian_product, noise_like
from bcdl.methods.products import Plain, widened


def kingma_kl(log_alpha: Tensor) -> Tensor:
    """KL of N(1, alpha) from the log-uniform prior: a cubic fit for alpha <= 1, and 0 at 1."""
    alpha = log_alpha.exp()
    cubic = alpha * (1.16145124 + alpha * (-1.50204118 + alpha * 0.58629921))
    return 0.24570927 - log_alpha / 2 - cubic


class VariationalDropoutLayer(NoisyLayer):
    def __init__(
        self,
        layer: Plain,
        type: str = "B",
        alpha_per: str = "unit",
        initial_alpha: float = 0.01,
        max_alpha: float = 1.0,
    ) -> None:
        super().__init__(layer)
        outputs, per_group, *kernel = self.weight.shape
        ones = [1] * len(kernel)
        shapes = {
            "layer": (1, 1, *ones),
            "unit": (1, per_group * self.product.groups, *ones),
            "weight": (outputs, per_group, *kernel),
        }
        require(type in ("A", "B"), f"type must be A or B, not {type!r}.")
        require(alpha_per in shapes, f"alpha_per must be layer, unit or weight, not {alpha_per!r}.")
        require(
            (type, alpha_per) != ("A", "weight"),
            "type A puts its noise on inputs, so it has no alpha for each weight. "
            "Choose alpha_per=unit, or type=B.",
        )
        require(
            0 < initial_alpha <= max_alpha <= 1,
            "the KL holds only up to alpha = 1, so it needs 0 < initial_alpha <= max_alpha <= 1, "
            f"not {initial_alpha} and {max_alpha}.",
        )
        self.on_inputs = type == "A"
        self.max_log_alpha = log(max_alpha)
        self.log_alpha = nn.Parameter(self.weight.new_full(shapes[alpha_per], log(initial_alpha)))

    def sample(self, x: Tensor) -> Tensor:
        if not self.on_inputs:
            return gaussian_product(self.product, x, self.weight, self._variance(), self.bias)
        std = (self._capped()[0] / 2).exp()
        return self.product(x.addcmul(x * std, noise_like(x)), self.weight, self.bias)

    def posterior(self) -> Posterior:
        return self.unless_held(Posterior(self.weight, self.bias, self._variance()))

    def kl(self) -> Tensor:
        # One term for each random factor, however many of them share an alpha.
        inputs = self.weight.shape[1] * self.product.groups
        factors = inputs if self.on_inputs else self.weight.numel()
        return kingma_kl(widened(self._capped())).mean() * factors

    def constrain(self) -> None:
        self.log_alpha.clamp_(max=self.max_log_alpha)

    def _capped(self) -> Tensor:
        # `clamp` may pass no gradient at the cap itself, and an alpha there could never fall again.
        return torch.where(self.log_alpha > self.max_log_alpha, self.max_log_alpha, self.log_alpha)

    def _variance(self) -> Tensor:
        alpha = self._capped().exp()
        if alpha.shape[1] > self.weight.shape[1]:
            alpha = self.product.along_weight(alpha, len(self.weight))
        return alpha * self.weight.square()

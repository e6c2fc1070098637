"""The base of methods whose posterior is an independent Gaussian for each weight."""

from math import log

import torch
from torch import Tensor, nn

from bcdl.errors import require
from bcdl.methods.base import NoisyLayer, Posterior
from bcdl.methods.divergences import log_alpha
from bcdl.methods.gaussian import gaussian_product
from bcdl.methods.products import Plain, widened

INITIAL_LOG_VAR = -9.0


class GaussianLayer(NoisyLayer):
    """Each weight is N(weight, exp(log_var)), and is pruned alone, by its log alpha. A subclass
    gives the prior, as its `kl`.

    Args:
        layer: The Linear, Conv1d or Conv2d to wrap.
        max_variance: The cap on each weight's variance, which `constrain` enforces.
    """

    score_name = "log alpha"

    def __init__(self, layer: Plain, max_variance: float = 1.0) -> None:
        super().__init__(layer)
        require(max_variance > 0, f"max_variance must be above 0, not {max_variance}.")
        self.max_log_var = log(max_variance)
        # Noise that is small against the weights lets a trained net survive its first steps.
        power = float(widened(self.weight.detach()).square().mean())
        self.first_log_var = min(INITIAL_LOG_VAR, log(power + 1e-8) - 5)
        self.log_var = nn.Parameter(torch.full_like(self.weight, self.first_log_var))

    def kl(self) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} needs a kl, which states its prior.")

    def sample(self, x: Tensor) -> Tensor:
        return gaussian_product(self.product, x, self.weight, self.log_var, self.bias, logs=True)

    def posterior(self) -> Posterior:
        score = log_alpha(self.weight, self.log_var)
        return self.unless_held(Posterior(self.weight, self.bias, self.log_var.exp(), score))

    def constrain(self) -> None:
        self.log_var.clamp_(max=self.max_log_var)

    def draw(self, std: float) -> None:
        super().draw(std)
        nn.init.normal_(self.log_var, INITIAL_LOG_VAR, std)

"""Sparse variational dropout (Molchanov, Ashukha and Vetrov 2017)."""

import torch
from torch import Tensor, nn

from bcdl.methods.base import NoisyLayer, Posterior
from bcdl.methods.divergences import kl_log_uniform, log_alpha
from bcdl.methods.gaussian import INITIAL_LOG_VAR, gaussian_product, initial_log_var, log_var_cap
from bcdl.methods.products import Plain


class SparseVdLayer(NoisyLayer):
    """Each weight is N(weight, exp(log_var)) under a log-uniform prior, and is pruned alone."""

    warmup_epochs = 20.0  # sooner, the KL prunes weights that have not yet learned anything

    def __init__(self, layer: Plain, max_variance: float = 1.0) -> None:
        super().__init__(layer)
        self.max_log_var = log_var_cap(max_variance)
        self.log_var = nn.Parameter(torch.full_like(self.weight, initial_log_var(self.weight)))

    def sample(self, x: Tensor) -> Tensor:
        return gaussian_product(self.product, x, self.weight, self.log_var.exp(), self.bias)

    def posterior(self) -> Posterior:
        score = log_alpha(self.weight, self.log_var)
        return self.unless_held(Posterior(self.weight, self.bias, self.log_var.exp(), score))

    def kl(self) -> Tensor:
        return kl_log_uniform(self.weight, self.log_var)

    def constrain(self) -> None:
        self.log_var.clamp_(max=self.max_log_var)

    def draw(self, std: float) -> None:
        super().draw(std)
        nn.init.normal_(self.log_var, INITIAL_LOG_VAR, std)

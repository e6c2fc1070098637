"""Bayesian Compression with the group normal-Jeffreys prior."""

from collections.abc import Sequence
from itertools import chain
from typing import Self

import torch
from torch import Tensor, nn

from bcdl.methods.divergences import kl_log_uniform, log_alpha
from bcdl.methods.mean_field import INITIAL_LOG_VAR
from bcdl.methods.scale_mixture import ScaleMixture

_MAX_SCALE_LOG_VAR = 5.0  # a dead group needs no more, and far more overflows


class BayesCompressionLayer(ScaleMixture):
    """Prior p(z) ∝ 1 / |z|, posterior z ~ N(scale, exp(scale_log_var)), pruned by log alpha."""

    def make_scales(self, zeros: Tensor) -> None:
        self.scale = nn.Parameter(zeros + 1)
        self.scale_log_var = nn.Parameter(zeros + INITIAL_LOG_VAR)

    def sample_scales(self, noise: Tensor) -> Tensor:
        return torch.addcmul(self.scale, (self.scale_log_var / 2).exp(), noise)

    def scale_posterior(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.scale, self.scale_log_var.exp(), log_alpha(self.scale, self.scale_log_var)

    @classmethod
    def scale_kl(cls, layers: Sequence[Self]) -> Tensor:
        moments = (map(layer.leading, (layer.scale, layer.scale_log_var)) for layer in layers)
        # A layer may only follow, and torch 2.9 gives an empty gradient one axis.
        return kl_log_uniform(*(x if x.numel() else x.flatten() for x in chain(*moments)))

    def constrain(self) -> None:
        super().constrain()
        self.scale_log_var.clamp_(max=_MAX_SCALE_LOG_VAR)

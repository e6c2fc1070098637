"""Bayesian Compression with the group horseshoe prior."""

from collections.abc import Sequence
from math import exp, log
from typing import Self

import torch
from torch import Tensor, nn

from bcdl.errors import require
from bcdl.methods.mean_field import INITIAL_LOG_VAR
from bcdl.methods.products import Plain, widened
from bcdl.methods.scale_mixture import ScaleMixture

# The prior draws a factor's log-variance to log 2, and z's moments grow as exp(exp(log-variance)).
_MAX_FACTOR_LOG_VAR = 2.0
# BatchNorm undoes a layer's shared scale, so the prior would draw its log down until every group
# passed for dead. In such a net it stops here.
_LEAST_SHARED = -2.0


class LogNormal(nn.Module):
    """A positive factor whose log is N(mean, exp(log_var))."""

    def __init__(self, mean: Tensor) -> None:
        super().__init__()
        self.mean = nn.Parameter(mean.clone())
        self.log_var = nn.Parameter(torch.full_like(mean, INITIAL_LOG_VAR))


def _kl_gamma(factors: Sequence[tuple[Tensor, ...]], power: int) -> Tensor:
    """From Gamma(1/2, 1) for a power of 1, and from InvGamma(1/2, 1) for -1."""
    m = power * widened(torch.cat([mean.flatten() for mean, _ in factors]))
    log_var = widened(torch.cat([each.flatten() for _, each in factors]))
    return ((m + log_var.exp() / 2).exp() - (m + log_var + 1 + log(2)) / 2).sum()


class BayesHorseshoeLayer(ScaleMixture):
    """z = tau0 sqrt(s_a s_b a b), with s_a and s_b shared by the layer, and a and b by a group.

    s_a is stored in units of tau0², which makes its prior Gamma(1/2, 1) and leaves its KL as is.
    """

    score_name = "minus the log of the scale's mode"
    threshold = 6.0
    has_layer_scale = True

    def __init__(
        self, layer: Plain, max_variance: float = 1.0, group: str = "auto", tau0: float = 1e-5
    ) -> None:
        require(tau0 > 0, f"tau0 must be above 0, not {tau0}.")
        self.log_tau0 = log(tau0)
        super().__init__(layer, max_variance, group)

    def make_scales(self, zeros: Tensor) -> None:
        self.scale_a, self.scale_b = LogNormal(zeros), LogNormal(zeros)
        self.shared_scale_a = LogNormal(zeros.new_zeros(1))
        # E[z] = exp(m + v / 2) starts at 1: s_b cancels tau0, and the initial variance too.
        start = -2 * self.log_tau0 - exp(INITIAL_LOG_VAR)
        self.shared_scale_b = LogNormal(zeros.new_full((1,), start))

    def sample_scales(self, noise: Tensor) -> Tensor:
        m, v = self._log_scale()
        return torch.addcmul(m, v.sqrt(), noise).exp()

    def scale_posterior(self) -> tuple[Tensor, Tensor, Tensor]:
        m, v = self._log_scale()
        mean = (m + v / 2).exp()
        return mean, mean**2 * v.expm1(), v - m  # the score is minus the log of z's mode

    @classmethod
    def scale_kl(cls, layers: Sequence[Self]) -> Tensor:
        a = [each for x in layers for each in x._moments(x.shared_scale_a, x.scale_a)]
        b = [each for x in layers for each in x._moments(x.shared_scale_b, x.scale_b)]
        return _kl_gamma(a, 1) + _kl_gamma(b, -1)

    def constrain(self) -> None:
        super().constrain()
        for factor in (self.shared_scale_a, self.shared_scale_b, self.scale_a, self.scale_b):
            factor.log_var.clamp_(max=_MAX_FACTOR_LOG_VAR)
        if self.normalised:
            least = 2 * (_LEAST_SHARED - self.log_tau0) - self.shared_scale_a.mean
            self.shared_scale_b.mean.clamp_(min=least)

    def _moments(self, shared: LogNormal, own: LogNormal) -> list[tuple[Tensor, ...]]:
        return [(shared.mean, shared.log_var), (self.leading(own.mean), self.leading(own.log_var))]

    def _log_scale(self) -> tuple[Tensor, Tensor]:
        """The mean and variance of log z, which is normal."""
        s_a, s_b, a, b = self.shared_scale_a, self.shared_scale_b, self.scale_a, self.scale_b
        m = (s_b.mean + 2 * self.log_tau0 + s_a.mean + a.mean + b.mean) / 2
        v = (s_a.log_var.exp() + s_b.log_var.exp() + a.log_var.exp() + b.log_var.exp()) / 4
        return m, v

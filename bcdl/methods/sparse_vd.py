"""Sparse variational dropout (Molchanov, Ashukha and Vetrov 2017)."""

from torch import Tensor

from bcdl.methods.divergences import kl_log_uniform
from bcdl.methods.mean_field import GaussianLayer


class SparseVdLayer(GaussianLayer):
    """The prior is log-uniform."""

    warmup_epochs = 20.0  # sooner, the KL prunes weights that have not yet learned anything

    def kl(self) -> Tensor:
        return kl_log_uniform(self.weight, self.log_var)

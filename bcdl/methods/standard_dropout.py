"""Dropout as first proposed (Hinton et al. 2012): mask in training, scale down in testing."""

import torch
from torch import Tensor, nn

from bcdl.methods.base import Posterior
from bcdl.methods.dropout import FixedRateLayer, keep_mask
from bcdl.methods.products import Plain


class StandardDropoutLayer(FixedRateLayer):
    def __init__(self, layer: Plain, p: float = 0.5) -> None:
        super().__init__(layer, p)
        # Undoes the scaling in testing. Not in place: another module may share the weight.
        self.weight = nn.Parameter(layer.weight.detach() / (1 - p), layer.weight.requires_grad)

    def sample(self, x: Tensor) -> Tensor:
        return self.output_for(x * keep_mask(x, self.p))

    def posterior(self) -> Posterior:
        return Posterior(self.weight * (1 - self.p), self.bias)

    def get_extra_state(self) -> Tensor:
        """The weight's scale depends on p, so a checkpoint states it. Version 1 did not."""
        return torch.tensor([self.steps, self.p], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        steps, p = state.tolist() if state.dim() else (state, self.p)
        self.steps = int(steps)
        self.weight.data *= (1 - p) / (1 - self.p)

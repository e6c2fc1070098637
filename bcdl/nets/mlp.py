"""Dense layers, for tables."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod

from torch import Tensor, nn
from torch.nn import functional as F

from bcdl.nets.shapes import check_widths


class MLP(nn.Module):
    """Layers fc1, fc2, ... over examples of any shape. With no hidden layer it is linear."""

    def __init__(self, shape: Sequence[int], classes: int, hidden: Sequence[int] = (32,)) -> None:
        super().__init__()
        check_widths("hidden", hidden, least=0)
        self.layers = [f"fc{number}" for number in range(1, len(hidden) + 2)]
        for name, sizes in zip(self.layers, pairwise([prod(shape), *hidden, classes]), strict=True):
            self.add_module(name, nn.Linear(*sizes))

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        for name in self.layers[:-1]:
            x = F.relu(getattr(self, name)(x))
        return getattr(self, self.layers[-1])(x)

"""The two nets of the MNIST compression literature."""

from collections.abc import Sequence
from math import prod

from torch import Tensor, nn
from torch.nn import functional as F

from bcdl.nets.mlp import MLP
from bcdl.nets.shapes import check_widths, image_channels


class LeNet300(MLP):
    """LeNet-300-100: two hidden layers over examples of any shape."""

    def __init__(
        self, shape: Sequence[int], classes: int, hidden: Sequence[int] = (300, 100)
    ) -> None:
        super().__init__(shape, classes, hidden)


class LeNet5(nn.Module):
    """LeNet-5-Caffe, which on MNIST is 20-50-800-500."""

    def __init__(
        self, shape: Sequence[int], classes: int, widths: Sequence[int] = (20, 50, 500)
    ) -> None:
        super().__init__()
        check_widths("widths", widths, least=3, most=3)
        self.conv1 = nn.Conv2d(image_channels("lenet5", shape, smallest=16), widths[0], 5)
        self.conv2 = nn.Conv2d(widths[0], widths[1], 5)
        positions = prod(((side - 4) // 2 - 4) // 2 for side in shape[1:])
        self.fc1 = nn.Linear(widths[1] * positions, widths[2])
        self.fc2 = nn.Linear(widths[2], classes)

    def forward(self, x: Tensor) -> Tensor:
        # Pooling commutes with ReLU, and done first it leaves a quarter of the work.
        x = F.relu(F.max_pool2d(self.conv1(x), 2))
        x = F.relu(F.max_pool2d(self.conv2(x), 2))
        x = F.relu(self.fc1(x.flatten(1)))
        return self.fc2(x)

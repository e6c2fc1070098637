"""A residual net that is small enough to train on a CPU."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from bcdl.nets.shapes import check_widths, image_channels


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential()
        if stride > 1 or inputs != outputs:
            self.shortcut.add_module("conv", nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.shortcut.add_module("norm", nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        branch = F.relu(self.norm1(self.conv1(x)))
        return F.relu(self.norm2(self.conv2(branch)) + self.shortcut(x))


class ResNet(nn.Module):
    """A stage of one block for each width. The stem's stride saves three quarters of the work."""

    def __init__(
        self, shape: Sequence[int], classes: int, widths: Sequence[int] = (16, 32, 64)
    ) -> None:
        super().__init__()
        check_widths("widths", widths)
        channels = image_channels("resnet", shape)
        self.stem = nn.Conv2d(channels, widths[0], 3, stride=2, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(widths[0])
        self.stages = [f"stage{number}" for number in range(1, len(widths) + 1)]
        for index, name in enumerate(self.stages):
            inputs, stride = (widths[index - 1], 2) if index else (widths[0], 1)
            self.add_module(name, Block(inputs, widths[index], stride))
        self.fc = nn.Linear(widths[-1], classes)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.norm(self.stem(x)))
        for name in self.stages:
            x = getattr(self, name)(x)
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))

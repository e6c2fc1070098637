"""The speed baseline: Bayesian Compression on the two LeNets as it is commonly written.

Per-image transforms behind a DataLoader, plain autograd, default Adam, nothing removed
while training. The fair variant has its data in one tensor, and fused Adam.
`benchmark.py` runs both.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.functional import to_tensor


class Digits(Dataset[tuple[Tensor, int]]):
    def __init__(self, images: np.ndarray, labels: np.ndarray) -> None:
        self.images, self.labels = images, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return 2 * (to_tensor(Image.fromarray(self.images[index])) - 0.5), int(self.labels[index])


class Gaussian(nn.Module):
    def __init__(self, *shape: int, centre: float = 0.0) -> None:
        super().__init__()
        self.mean = nn.Parameter(centre + 0.01 * torch.randn(shape))
        self.log_var = nn.Parameter(-9 + 0.01 * torch.randn(shape))

    def kl_to_standard_normal(self) -> Tensor:
        return 0.5 * (self.log_var.exp() + self.mean**2 - 1 - self.log_var).sum()

    def kl_to_log_uniform(self) -> Tensor:
        log_alpha = self.log_var - (self.mean**2 + 1e-8).log()
        fit = 0.63576 * (1 - torch.sigmoid(1.87320 + 1.48695 * log_alpha))
        return (fit + 0.5 * F.softplus(-log_alpha)).sum()


class ScaleMixtureLinear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.scale = Gaussian(inputs, centre=1.0)
        self.weight = Gaussian(outputs, inputs)
        self.bias = Gaussian(outputs)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return F.linear(x * self.scale.mean, self.weight.mean, self.bias.mean)
        x = x * (self.scale.mean + (self.scale.log_var / 2).exp() * torch.randn_like(x))
        mean = F.linear(x, self.weight.mean, self.bias.mean)
        var = F.linear(x**2, self.weight.log_var.exp(), self.bias.log_var.exp())
        return mean + var.sqrt() * torch.randn_like(mean)

    def kl(self) -> Tensor:
        return (
            self.scale.kl_to_log_uniform()
            + self.weight.kl_to_standard_normal()
            + self.bias.kl_to_standard_normal()
        )


class ScaleMixtureConv(ScaleMixtureLinear):
    def __init__(self, inputs: int, outputs: int, size: int) -> None:
        nn.Module.__init__(self)
        self.scale = Gaussian(outputs, 1, 1, centre=1.0)
        self.weight = Gaussian(outputs, inputs, size, size)
        self.bias = Gaussian(outputs)

    def forward(self, x: Tensor) -> Tensor:
        mean = F.conv2d(x, self.weight.mean, self.bias.mean)
        if not self.training:
            return mean * self.scale.mean
        var = F.conv2d(x**2, self.weight.log_var.exp(), self.bias.log_var.exp())
        noise = torch.randn(*mean.shape[:2], 1, 1, device=x.device)
        z = self.scale.mean + (self.scale.log_var / 2).exp() * noise
        return z * (mean + var.sqrt() * torch.randn_like(mean))


def lenet300() -> nn.Sequential:
    return nn.Sequential(
        nn.Flatten(),
        *(ScaleMixtureLinear(784, 300), nn.ReLU()),
        *(ScaleMixtureLinear(300, 100), nn.ReLU()),
        ScaleMixtureLinear(100, 10),
    )


def lenet5() -> nn.Sequential:
    return nn.Sequential(
        *(ScaleMixtureConv(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(ScaleMixtureConv(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Flatten(),
        *(ScaleMixtureLinear(800, 500), nn.ReLU()),
        ScaleMixtureLinear(500, 10),
    )


class TensorLoader:
    """The batches of a DataLoader, cut from one tensor on the device."""

    def __init__(self, digits: Digits, device: str, shuffle: bool) -> None:
        self.x = 2 * (torch.tensor(digits.images, device=device)[:, None] / 255 - 0.5)
        self.y = torch.tensor(digits.labels, device=device).long()
        self.order = torch.randperm if shuffle else torch.arange

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for rows in self.order(len(self.y), device=self.y.device).split(128):
            yield self.x[rows], self.y[rows]


def fit(
    net: nn.Module, train: Digits, test: Digits, epochs: int, device: str, fair: bool = False
) -> Iterator[float]:
    """Yields the test error after each epoch, in percent."""
    train_batches, test_batches = (
        TensorLoader(digits, device, shuffle) if fair else DataLoader(digits, 128, shuffle)
        for digits, shuffle in ((train, True), (test, False))
    )
    layers = [layer for layer in net.to(device).children() if isinstance(layer, ScaleMixtureLinear)]
    optimizer = torch.optim.Adam(net.parameters(), fused=fair or None)
    for _ in range(epochs):
        net.train()
        for x, y in train_batches:
            optimizer.zero_grad()
            kl = sum(layer.kl() for layer in layers)
            (F.cross_entropy(net(x.to(device)), y.to(device)) + kl / len(train)).backward()
            optimizer.step()
            with torch.no_grad():
                for layer in layers:
                    layer.weight.log_var.clamp_(max=0)
                    layer.bias.log_var.clamp_(max=0)
        net.eval()
        with torch.no_grad():
            wrong = sum(
                int((net(x.to(device)).argmax(1) != y.to(device)).sum()) for x, y in test_batches
            )
        yield 100 * wrong / len(test)

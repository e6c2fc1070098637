"""Convolutions along a signal."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn

from bcdl.errors import require
from bcdl.nets.shapes import check_widths


class Centred(nn.Module):
    """Takes each channel's own mean out of each example."""

    def forward(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True)


def conv1d(
    shape: Sequence[int],
    classes: int,
    widths: Sequence[int] = (8, 16, 16),
    kernel: int = 7,
    stride: int = 2,
    remove: Literal["auto", "mean_and_scale", "mean"] | None = "auto",
    spectrum: bool = False,
) -> nn.Module:
    """Strided convs with BatchNorm, an average over time, and one dense layer.

    An example is a flat row, or (channels, length). `remove` first takes out each example's own
    level and gain, which differ between sensors and between people. With "auto" it does so
    unless the example is a `spectrum`, whose channels' levels are what tells sounds apart.
    """
    check_widths("widths", widths)
    require(kernel > 0 and stride > 0, "net.kernel and net.stride must be 1 or more.")
    require(
        len(shape) <= 2 and shape[-1] > 1,
        f"net=conv1d takes a row of samples or (channels, length), but an example has the shape "
        f"{tuple(shape)}. For a signal of many channels, add data.layout=channels_first or "
        "channels_last. For images, use net=resnet.",
    )
    layers, channels = OrderedDict[str, nn.Module](), shape[0] if len(shape) == 2 else 1
    if len(shape) == 1:
        layers["signal"] = nn.Unflatten(1, (1, shape[0]))
    if remove and not (remove == "auto" and spectrum):
        layers["remove"] = Centred() if remove == "mean" else nn.InstanceNorm1d(channels)
    length = shape[-1]
    for number, width in enumerate(widths, 1):
        step = stride if length > stride else 1  # BatchNorm needs two values, even of one example
        layers[f"conv{number}"] = nn.Conv1d(channels, width, kernel, step, kernel // 2, bias=False)
        layers[f"norm{number}"] = nn.BatchNorm1d(width)
        layers[f"relu{number}"] = nn.ReLU()
        channels, length = width, -(-length // step)
    layers.update(average=nn.AdaptiveAvgPool1d(1), flatten=nn.Flatten())
    layers["fc"] = nn.Linear(channels, classes)
    return nn.Sequential(layers)

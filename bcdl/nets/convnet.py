"""A plain CNN, small enough for a microcontroller."""

from collections import OrderedDict
from collections.abc import Sequence
from math import prod

from torch import nn

from bcdl.errors import require
from bcdl.nets.shapes import check_widths, image_channels


def convnet(
    shape: Sequence[int],
    classes: int,
    widths: Sequence[int] = (12, 24, 48),
    pools: Sequence[int] = (2, 1, 2),
    kernel: int = 3,
    reduce: int = 1,
) -> nn.Module:
    """Unpadded convs, each with BatchNorm, a max pool and ReLU, and then one dense layer.

    `reduce` first averages blocks of that many pixels a side.
    """
    check_widths("widths", widths)
    check_widths("pools", pools, least=len(widths), most=len(widths))
    require(kernel > 0 and reduce > 0, "net.kernel and net.reduce must be 1 or more.")
    smallest = 1
    for pool in reversed(pools):
        smallest = smallest * pool + kernel - 1
    channels = image_channels("convnet", shape, smallest * reduce)
    layers = OrderedDict[str, nn.Module]({"reduce": nn.AvgPool2d(reduce)} if reduce > 1 else {})
    sides = [side // reduce for side in shape[1:]]
    for number, (width, pool) in enumerate(zip(widths, pools, strict=True), 1):
        layers[f"conv{number}"] = nn.Conv2d(channels, width, kernel, bias=False)
        layers[f"norm{number}"] = nn.BatchNorm2d(width)
        if pool > 1:
            layers[f"pool{number}"] = nn.MaxPool2d(pool)
        layers[f"relu{number}"] = nn.ReLU()
        channels, sides = width, [(side - kernel + 1) // pool for side in sides]
    layers.update(flatten=nn.Flatten(), fc=nn.Linear(channels * prod(sides), classes))
    return nn.Sequential(layers)

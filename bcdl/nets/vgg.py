"""The CIFAR-10 net of the Bayesian Compression paper."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import nn

from bcdl.nets.shapes import check_widths, image_channels

_CONVS_BY_STAGE = (2, 2, 3, 3, 3)


def vgg(
    shape: Sequence[int], classes: int, widths: Sequence[int] = (64, 128, 256, 512, 512)
) -> nn.Module:
    """VGG-16's thirteen convs with BatchNorm, then two dense layers. Fewer widths, fewer stages."""
    check_widths("widths", widths, most=len(_CONVS_BY_STAGE))
    channels, side = image_channels("vgg", shape), min(shape[1:])
    layers = OrderedDict[str, nn.Module]()
    for stage, (width, convs) in enumerate(zip(widths, _CONVS_BY_STAGE, strict=False), 1):
        for index in range(1, convs + 1):
            layers[f"conv{stage}_{index}"] = nn.Conv2d(channels, width, 3, padding=1, bias=False)
            layers[f"norm{stage}_{index}"] = nn.BatchNorm2d(width)
            layers[f"relu{stage}_{index}"] = nn.ReLU()
            channels = width
        if side > 1:
            layers[f"pool{stage}"] = nn.MaxPool2d(2, ceil_mode=True)
            side = (side + 1) // 2
    layers.update(
        average=nn.AdaptiveAvgPool2d(1),  # changes nothing up to 32x32
        flatten=nn.Flatten(),
        fc1=nn.Linear(channels, channels, bias=False),
        norm=nn.BatchNorm1d(channels),
        relu=nn.ReLU(),
        fc2=nn.Linear(channels, classes),
    )
    return nn.Sequential(layers)

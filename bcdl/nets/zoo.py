"""torchvision's classifiers, untrained."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torchvision import models

from bcdl.errors import require, suggest
from bcdl.nets.shapes import check_fits, image_channels

# Their auxiliary heads would make training return a tuple.
_WITH_AUXILIARY_HEADS = ("googlenet", "inception_v3")
# The least side that survives each family's unpadded strides. The others take any size.
_SMALLEST = {
    "alexnet": 63,
    "convnext": 32,
    "densenet": 29,
    "googlenet": 15,
    "inception": 75,
    "squeezenet1_0": 21,
    "squeezenet1_1": 17,
    "swin": 4,
    "vgg": 32,
}
_MAXVIT_SIDE = 224  # its five halvings must leave whole windows of 7


def build(shape: Sequence[int], classes: int, name: str = "resnet18") -> nn.Module:
    known = models.list_models(module=models)
    require(name in known, f"torchvision has no classifier {name}. {suggest(str(name), known)}")
    channels = image_channels("torchvision", shape)
    net = models.get_model(name, weights=None, num_classes=classes, **_options(name, *shape[1:]))
    first = next(module for module in net.modules() if isinstance(module, nn.Conv2d))
    if first.in_channels != channels:
        first.in_channels = channels
        shape_of_filters = (first.out_channels, channels, *first.kernel_size)
        first.weight = nn.Parameter(first.weight.new_empty(shape_of_filters))
        first.reset_parameters()
    check_fits(name, net, shape, classes)
    return net


def _options(name: str, height: int, width: int) -> dict[str, Any]:
    """What fits the net to images of this size, if it can be fitted."""

    def needs(fits: bool, what: str, side: int) -> None:
        require(
            fits,
            f"{name} needs {what}, and these have {height}x{width} pixels. Resize them, as "
            f"data.size={side} does for an image folder, or choose a net such as resnet18.",
        )

    if name.startswith("vit"):
        patch = int(name.rpartition("_")[2])
        fits = height == width and not height % patch
        needs(fits, f"square images whose side is a multiple of {patch}", height + -height % patch)
        return {"image_size": height}
    if name.startswith("maxvit"):
        fits = height == width and not height % _MAXVIT_SIDE
        needs(fits, f"square images whose side is a multiple of {_MAXVIT_SIDE}", _MAXVIT_SIDE)
        return {"input_size": (height, width)}
    least = next((side for family, side in _SMALLEST.items() if name.startswith(family)), 1)
    needs(min(height, width) >= least, f"images of at least {least}x{least}", least)
    return {"aux_logits": False, "init_weights": True} if name in _WITH_AUXILIARY_HEADS else {}

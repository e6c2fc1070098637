"""torchvision's classifiers, untrained."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torchvision import models

from bcdl.errors import BcdlError, require, suggest
from bcdl.nets.shapes import check_fits, image_channels

# Their auxiliary heads would make training return a tuple.
_WITH_AUXILIARY_HEADS = ("googlenet", "inception_v3")


def build(shape: Sequence[int], classes: int, name: str = "resnet18") -> nn.Module:
    known = models.list_models(module=models)
    require(name in known, f"torchvision has no classifier {name}. {suggest(str(name), known)}")
    channels = image_channels("torchvision", shape)
    try:
        net = models.get_model(name, weights=None, num_classes=classes, **_options(name, shape))
    except (AssertionError, ValueError) as error:  # a transformer's patches must tile the image
        raise BcdlError(
            f"{name} cannot take images of {shape[1]}x{shape[2]} pixels: {error} Resize them, as "
            "data.size=224 does for an image folder, or choose a net such as resnet18."
        ) from error
    first = next(module for module in net.modules() if isinstance(module, nn.Conv2d))
    if first.in_channels != channels:
        first.in_channels = channels
        shape_of_filters = (first.out_channels, channels, *first.kernel_size)
        first.weight = nn.Parameter(first.weight.new_empty(shape_of_filters))
        first.reset_parameters()
    check_fits(name, net, shape, classes)
    return net


def _options(name: str, shape: Sequence[int]) -> dict[str, Any]:
    if name.startswith("vit"):
        return {"image_size": shape[1]}
    if name.startswith("maxvit"):
        return {"input_size": tuple(shape[1:])}
    return {"aux_logits": False, "init_weights": True} if name in _WITH_AUXILIARY_HEADS else {}

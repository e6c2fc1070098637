"""Checks that a net fits its data."""

from collections.abc import Sequence
from contextlib import suppress
from math import inf

import torch
from torch import nn

from bcdl.capture.calls import first_output
from bcdl.errors import BcdlError, require

UNKNOWN_OUTPUTS = "The data has no labels to show how many outputs the net has. Add data.outputs=N."


def image_channels(net: str, shape: Sequence[int], smallest: int = 1) -> int:
    """The channels of an image that `net` can take, whose sides are at least `smallest`."""
    require(
        len(shape) == 3,
        f"net={net} convolves images, but an example has the shape {tuple(shape)}. "
        "Use net=mlp or net=lenet300, which take any shape, or net=conv1d for a signal.",
    )
    channels, height, width = shape
    require(
        min(height, width) >= smallest,
        f"net={net} needs images of at least {smallest}x{smallest} pixels, and these have "
        f"{height}x{width}. Use net=resnet or net=lenet300, which take any size.",
    )
    return channels


def check_widths(key: str, widths: Sequence[int], least: int = 1, most: float = inf) -> None:
    count = least if least == most else f"{least} or more" if most == inf else f"{least} to {most}"
    require(
        isinstance(widths, Sequence)
        and least <= len(widths) <= most
        and all(isinstance(width, int) and width > 0 for width in widths),
        f"net.{key}={widths} must be a list of {count} whole numbers above 0.",
    )


def takes_integers(net: nn.Module, shape: Sequence[int]) -> bool:
    """Whether it runs on integers and not on floats, as a net that looks up token ids does."""

    def runs(dtype: torch.dtype) -> bool:
        with suppress(Exception), torch.no_grad():
            net(torch.zeros(2, *shape, dtype=dtype))
            return True
        return False

    training = net.training
    net.eval()
    found = not runs(torch.float32) and runs(torch.int64)
    net.train(training)
    return found


def check_fits(name: str, net: nn.Module, shape: Sequence[int], classes: int) -> None:
    """Tries a net from elsewhere on one batch, which also gives lazy layers their sizes."""
    batch = torch.zeros(2, *shape, dtype=torch.int64 if takes_integers(net, shape) else None)
    try:
        with torch.no_grad():
            found = tuple(first_output(net.eval(), batch).shape)
    except BcdlError:
        raise
    except Exception as error:
        raise BcdlError(
            f"{name} fails on a batch of the data's shape, {tuple(batch.shape)}. "
            f"{type(error).__name__}: {error}\nChange the net, or the data: image folders take "
            "data.size and data.channels, and npz files data.layout."
        ) from error
    net.train()
    require(
        not classes or found == (2, classes) or (found, classes) == ((2,), 1),
        f"The data calls for {classes} outputs, one for each class, label or quantity, so for 2 "
        f"examples {name} must return the shape (2, {classes}). It returns {found}."
        + (" For two classes and one output, add task=binary." if classes == 2 else ""),
    )

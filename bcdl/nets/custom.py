"""A user's own net, from a Python file."""

import inspect
from collections.abc import Sequence

from torch import nn

from bcdl import users_code
from bcdl.errors import require
from bcdl.nets.shapes import UNKNOWN_OUTPUTS, check_fits


def build(shape: Sequence[int], classes: int, source: str | None = None) -> nn.Module:
    """Calls the class or function that `source` names, with the arguments that it asks for."""
    what = "a class or a function that makes the net"
    factory, name, path = users_code.named(source, "net", what)
    require(
        not isinstance(factory, nn.Module),
        f"{name} in {path} is a net already. Name its class, or a function that returns it.",
    )
    offered = {"shape": tuple(shape), "classes": classes, "num_classes": classes}
    named = inspect.signature(factory).parameters
    arguments = {key: value for key, value in offered.items() if key in named}
    require(classes or arguments.keys() <= {"shape"}, UNKNOWN_OUTPUTS)
    with users_code.running(path, f"Calling {name}, with at most shape, classes and num_classes,"):
        net = factory(**arguments)
    require(
        isinstance(net, nn.Module),
        f"{name} must return a torch.nn.Module, and returned {type(net).__name__}.",
    )
    check_fits(name, net.cpu(), shape, classes)
    return net

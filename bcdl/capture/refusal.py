"""Why a model cannot have a graph file."""

import traceback

from torch import nn

from bcdl.errors import BcdlError

UNKNOWN_OP = "the file format has no such op"


class NoGraph(BcdlError):
    """The model can be stored as weights, but not with its graph."""


def no_graph(cause: str) -> NoGraph:
    return NoGraph(
        f"{cause.rstrip('.')}. Pass weights_only=True (key: weights_only=true) to store the "
        "weights alone, and load them into your own model with load_into."
    )


def place(model: nn.Module, path: str) -> str:
    if not path:
        return "the model's forward"
    return f"module {path!r} ({type(model.get_submodule(path)).__name__})"


def place_of(model: nn.Module, error: BaseException) -> str:
    """The innermost module that was running when `error` was raised."""
    paths = {id(module): path for path, module in model.named_modules()}
    owners = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return place(model, ["", *(paths[owner] for owner in owners if owner in paths)][-1])

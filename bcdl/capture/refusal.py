"""Why a model cannot have a graph file."""

from inspect import currentframe
from traceback import walk_stack, walk_tb

from torch import nn

from bcdl.errors import BcdlError

UNKNOWN_OP = "the file format has no such op"


class NoGraph(BcdlError):
    """The model can be stored as weights, but not with its graph. Its argument is the cause."""

    def __str__(self) -> str:
        return (
            f"{self.args[0].rstrip('.')}. Pass weights_only=True (key: weights_only=true) to store "
            "the weights alone, and load them into your own model with load_into."
        )


def place(model: nn.Module, path: str) -> str:
    if not path:
        return "the model's forward"
    return f"module {path!r} ({type(model.get_submodule(path)).__name__})"


def place_of(model: nn.Module, error: BaseException | None = None) -> str:
    """The innermost module that is running, or that was when `error` was raised."""
    paths = {id(module): path for path, module in model.named_modules()}
    inside_out = [*walk_tb(error.__traceback__)][::-1] if error else walk_stack(currentframe())
    owners = (id(frame.f_locals.get("self")) for frame, _ in inside_out)
    return place(model, next((paths[owner] for owner in owners if owner in paths), ""))

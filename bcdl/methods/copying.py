"""Copying a user's model, whatever it carries."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.overrides import TorchFunctionMode


def copy_of(model: nn.Module, replacements: dict[int, Any] | None = None) -> nn.Module:
    """A deep copy, with `replacements[id(part)]` in place of a part, which is then not copied."""
    with _DetachComputed():
        model = copy.deepcopy(model, replacements)
    for module in model.modules():
        # A parametrisation lives in a class made for one module, which removing it edits.
        if is_parametrized(module):
            shared = type(module)
            module.__class__ = type(shared.__name__, shared.__bases__, dict(vars(shared)))
    return model


class _DetachComputed(TorchFunctionMode):
    """torch refuses to copy a computed tensor, such as the weight that a pruning hook leaves."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))

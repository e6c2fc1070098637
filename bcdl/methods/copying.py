"""Copying a user's model, whatever it carries."""

import copy
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from bcdl.errors import BcdlError
from bcdl.torch_internals import Intercept

Held = TypeVar("Held")


def deep_copy(value: Held, copies: dict[int, Any] | None = None) -> Held:
    def detach_computed(function: Any, args: Any, kwargs: Any) -> Any:
        # torch refuses to copy a computed tensor, such as the weight that a pruning hook leaves.
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **kwargs)

    with Intercept(detach_computed):
        return copy.deepcopy(value, copies)


def copy_of(model: nn.Module, replacements: dict[int, Any] | None = None) -> nn.Module:
    """A deep copy, with `replacements[id(part)]` in place of a part, which is then not copied."""
    copies = {} if replacements is None else replacements
    try:
        model = deep_copy(model, copies)
    except (RuntimeError, TypeError) as error:
        raise BcdlError(
            f"This model cannot be copied: {error}. Remove that attribute for this call."
        ) from error
    for module in model.modules():
        # A parametrisation lives in a class made for one module, which removing it edits.
        if is_parametrized(module):
            shared = type(module)
            module.__class__ = type(shared.__name__, shared.__bases__, dict(vars(shared)))
        _rebind(vars(module), copies)
        for held in vars(module).values():  # the hooks among them
            if isinstance(held, dict | list):
                _rebind(held, copies)
    return model


def _rebind(holder: dict[Any, Any] | list[Any], copies: dict[int, Any]) -> None:
    """deepcopy shares functions, so a lambda, a hook or a wrapped forward that names the model
    would go on running the original, and no change to the copy would show."""
    for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        if isinstance(value, FunctionType | MethodType):
            holder[key] = _rebound(value, copies)


def _rebound(value: Any, copies: dict[int, Any]) -> Any:
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, MethodType):
        function, owner = _rebound(value.__func__, copies), _rebound(value.__self__, copies)
        same = function is value.__func__ and owner is value.__self__
        return value if same else MethodType(function, owner)
    if not isinstance(value, FunctionType):
        return value
    copies[id(value)] = value  # it may refer to itself
    cells = list(value.__closure__ or ())
    named = {name: value.__globals__.get(name) for name in value.__code__.co_names}
    named = {name: old for name, old in named.items() if not isinstance(old, FunctionType)}
    moved = {n: new for n, old in named.items() if (new := _rebound(old, copies)) is not old}
    same = not moved
    for place, cell in enumerate(cells):
        with suppress(ValueError):  # a variable that is not yet assigned
            if (new := _rebound(cell.cell_contents, copies)) is not cell.cell_contents:
                cells[place], same = CellType(new), False
    if same:
        return value
    scope = value.__globals__ | moved if moved else value.__globals__
    twin = FunctionType(value.__code__, scope, value.__name__, value.__defaults__, tuple(cells))
    twin.__kwdefaults__ = value.__kwdefaults__
    vars(twin).update(vars(value))
    copies[id(value)] = twin
    return twin

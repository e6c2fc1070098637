"""The `output` option: which of a model's outputs is kept and checked."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from bcdl.errors import BcdlError, require, suggest

Choice = str | int | Callable[..., Any]


def keep_output(model: nn.Module, choice: Choice | None) -> nn.Module:
    """In place. A hook leaves the model's class and the names of its tensors as they are."""
    if choice is not None:
        require(
            callable(choice) or type(choice) in (str, int),
            f"output must be a key, an index or a function, not {choice!r}.",
        )
        model.register_forward_hook(_Kept(choice), with_kwargs=True)
    return model


@dataclass(frozen=True)
class _Kept:
    choice: Choice

    def __call__(self, model: nn.Module, args: Any, kwargs: dict[str, Any], outputs: Any) -> Any:
        if not callable(self.choice):
            return _picked(outputs, self.choice)
        given = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
        return self.choice(outputs, **{k: given[k] for k in _asked(self.choice) if k in given})


def _asked(function: Callable[..., Any]) -> list[str]:
    """The names of its parameters after the first, which take the model's inputs."""
    return [] if inspect.isbuiltin(function) else list(inspect.signature(function).parameters)[1:]


def _picked(outputs: Any, choice: str | int) -> Any:
    require(
        not isinstance(outputs, Tensor),
        f"The model gives one tensor, so there is no output {choice!r} to pick. Leave output out.",
    )
    if isinstance(outputs, Mapping):
        named = dict(outputs)
    else:
        named = (
            outputs._asdict() if hasattr(outputs, "_asdict") else getattr(outputs, "__dict__", {})
        )
    listed = list(named.values() or outputs)
    if isinstance(choice, int) and -len(listed) <= choice < len(listed):
        return listed[choice]
    if choice in named:  # it keeps its name, which says what it is, and which ONNX gives it
        return {choice: named[choice]}
    choices = [*map(str, named)] or [*map(str, range(len(listed)))]
    raise BcdlError(f"The model has no output {choice!r}. {suggest(str(choice), choices)}")

"""How a net uses its Linear and Conv layers: in which order, and whether only by calling them."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bcdl.errors import BcdlError
from bcdl.methods.copying import copy_of
from bcdl.methods.products import Plain, is_transposed_linear
from bcdl.torch_internals import Intercept, tensor_leaves

Example = Tensor | tuple[Any, ...] | Mapping[str, Any]


@dataclass(frozen=True)
class Usage:
    order: list[str]  # the layers' names, once for each use
    exposed: set[str]  # those whose weight or bias is also used without calling the layer

    @classmethod
    def as_defined(cls, model: nn.Module) -> "Usage":
        return cls(list(_layers(model).values()), set())

    @classmethod
    def of(cls, model: nn.Module, example: Example | None) -> "Usage":
        """Without an example, the order is that of definition, and only ties are known."""
        defined = cls.as_defined(model).order
        holders = Counter(p for module in model.modules() for p in module.parameters(False))
        layers = _layers(model).items()
        tied = {name for m, name in layers if any(holders[p] > 1 for p in m.parameters(False))}
        if example is None:
            return cls(defined, tied)
        try:
            seen = cls.seen(model, *arguments_of(example))
        except Exception as error:
            raise BcdlError(
                f"The model cannot run on example_input: {error}. Give a batch as the model takes "
                "it, on its device: a tensor, a tuple of arguments or a dict of keywords."
            ) from error
        return cls(seen.order or defined, seen.exposed | tied)

    @classmethod
    def seen(cls, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Usage":
        with scratch_copy(model) as scratch:
            return cls._watched(scratch, args, kwargs)

    @classmethod
    def _watched(cls, scratch: nn.Module, args: Sequence[Any], kwargs: Any) -> "Usage":
        names, usage = _layers(scratch), cls([], set())
        owners = {id(p): name for layer, name in names.items() for p in layer.parameters(False)}
        running: list[str] = []

        def enter(layer: nn.Module, *_: Any) -> None:
            running.append(names[layer])
            usage.order.append(names[layer])

        def note_reads(function: Any, args: Any, kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            for place, tensor in enumerate(tensor_leaves((args, kwargs))):
                name = owners.get(id(tensor))
                outside = name not in running and tensor_leaves(result)
                if name is not None and outside and _takes_values(function.__name__, place == 0):
                    usage.order.append(name)
                    usage.exposed.add(name)
            return result

        for layer in names:
            layer.register_forward_pre_hook(enter, prepend=True)
            layer.register_forward_hook(lambda layer, *_: running.remove(names[layer]))
        with Intercept(note_reads):
            scratch(*args, **kwargs)
        return usage


def arguments_of(example: Example) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if isinstance(example, Mapping):
        return (), example
    return example if isinstance(example, tuple) else (example,), {}


@contextmanager
def scratch_copy(model: nn.Module) -> Iterator[nn.Module]:
    """A forward may count its calls, cache its inputs or draw random numbers."""
    gpus = {p.device for p in model.parameters() if p.is_cuda}
    with torch.random.fork_rng(gpus), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        yield copy_of(model, {id(p): p for p in model.parameters()}).eval()


def _layers(model: nn.Module) -> dict[nn.Module, str]:
    modules = model.named_modules()
    return {m: name for name, m in modules if isinstance(m, Plain) or is_transposed_linear(m)}


def _takes_values(operation: str, first: bool) -> bool:
    """Whether an operation uses more of a tensor, its `first` argument or not, than its kind."""
    makes_another = operation.startswith("new_") or operation.endswith("_like")
    casts_another = operation in ("to", "type_as") and not first
    return not (makes_another or casts_another)

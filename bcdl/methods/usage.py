"""How a net uses its Linear and Conv layers: in which order, and whether only by calling them."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bcdl.errors import BcdlError
from bcdl.methods.copying import copy_of
from bcdl.methods.products import Plain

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
        args = example if isinstance(example, tuple) else (example,)
        try:
            seen = cls.seen(model, *((), example) if isinstance(example, Mapping) else (args, {}))
        except Exception as error:
            raise BcdlError(
                f"The model cannot run on example_input: {error}. Give a batch as the model takes "
                "it, on its device: a tensor, a tuple of arguments or a dict of keywords."
            ) from error
        return cls(seen.order or defined, seen.exposed | tied)

    @classmethod
    def seen(cls, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Usage":
        # A forward may count its calls, cache its inputs or draw random numbers.
        scratch = copy_of(model, {id(p): p for p in model.parameters()}).eval()
        gpus = {p.device for p in model.parameters() if p.is_cuda}
        with torch.random.fork_rng(gpus), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with _Watch(scratch) as watch:
                scratch(*args, **kwargs)
        return cls(watch.order, watch.read)


def _layers(model: nn.Module) -> dict[nn.Module, str]:
    return {module: name for name, module in model.named_modules() if isinstance(module, Plain)}


class _Watch(TorchFunctionMode):
    """Notes each operation on a layer's parameters, unless that layer is the one running."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.names = _layers(model)
        self.owners = {id(p): layer for layer in self.names for p in layer.parameters(False)}
        self.order: list[str] = []
        self.read: set[str] = set()
        self.running: list[nn.Module] = []
        for layer in self.names:
            layer.register_forward_pre_hook(self._enter, prepend=True)
            layer.register_forward_hook(self._leave)

    def _enter(self, layer: nn.Module, *_: Any) -> None:
        self.running.append(layer)
        self.order.append(self.names[layer])

    def _leave(self, *_: Any) -> None:
        self.running.pop()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        for place, tensor in enumerate(_tensors((args, kwargs)) if _tensors(result) else ()):
            layer = self.owners.get(id(tensor))
            if layer and layer not in self.running and _takes_values(func.__name__, place == 0):
                self.order.append(self.names[layer])
                self.read.add(self.names[layer])
        return result


def _takes_values(operation: str, first: bool) -> bool:
    """Whether an operation uses more of a tensor, its `first` argument or not, than its kind."""
    makes_another = operation.startswith("new_") or operation.endswith("_like")
    casts_another = operation in ("to", "type_as") and not first
    return not (makes_another or casts_another)


def _tensors(nested: Any) -> list[Tensor]:
    if isinstance(nested, list | tuple | dict):
        parts = nested.values() if isinstance(nested, dict) else nested
        return [tensor for part in parts for tensor in _tensors(part)]
    return [nested] if isinstance(nested, Tensor) else []

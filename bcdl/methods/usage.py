"""How a net uses its Linear and Conv layers: in which order, and whether only by calling them."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from bcdl.errors import BcdlError
from bcdl.methods.attributes import attribute_chains
from bcdl.methods.copying import copy_of
from bcdl.methods.products import Plain

Example = Tensor | tuple[Any, ...] | Mapping[str, Any]

_PROPERTIES = {
    "device",
    "dim",
    "dtype",
    "is_cuda",
    "ndim",
    "numel",
    "requires_grad",
    "shape",
    "size",
}


@dataclass(frozen=True)
class Usage:
    order: list[str]  # the layers' names, once for each use
    exposed: set[str]  # those whose weight or bias is also used without calling the layer

    @classmethod
    def as_defined(cls, model: nn.Module) -> "Usage":
        return cls(list(_layers(model).values()), set())

    @classmethod
    def of(cls, model: nn.Module, example: Example | None) -> "Usage":
        """Seen on the example if there is one, and otherwise worked out from the code."""
        # A forward may count its calls, cache its inputs or draw random numbers.
        scratch = copy_of(model, {id(p): p for p in model.parameters()}).eval()
        gpus = {p.device for p in model.parameters() if p.is_cuda}
        with torch.random.fork_rng(gpus), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            uses = list(_traced(scratch)) if example is None else _watched(scratch, example)
        names = _layers(scratch)
        read = {layer for layer, called in uses if not called}
        return cls(
            [names[layer] for layer, _ in uses] or list(names.values()),
            {names[layer] for layer in read | _tied(scratch)},
        )


class _Use(NamedTuple):
    layer: nn.Module
    called: bool  # or else its weight or bias was read


def _layers(model: nn.Module) -> dict[nn.Module, str]:
    return {module: name for name, module in model.named_modules() if isinstance(module, Plain)}


def _owners(model: nn.Module) -> dict[int, nn.Module]:
    return {id(p): layer for layer in _layers(model) for p in layer.parameters(recurse=False)}


def _tied(model: nn.Module) -> set[nn.Module]:
    holders = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    return {m for m in _layers(model) if any(holders[p] > 1 for p in m.parameters(recurse=False))}


def _takes_values(operation: str, first: bool = True) -> bool:
    """Whether an operation uses more of a tensor, its `first` argument or not, than its kind."""
    makes_another = operation.startswith("new_") or operation.endswith("_like")
    casts_another = operation in ("to", "type_as") and not first
    return not (operation in _PROPERTIES or makes_another or casts_another)


def _watched(model: nn.Module, example: Example) -> list[_Use]:
    watch = _Watch(model)
    try:
        with watch:
            if isinstance(example, Mapping):
                model(**example)
            else:
                model(*example if isinstance(example, tuple) else [example])
    except Exception as error:
        raise BcdlError(
            f"The model cannot run on example_input: {error}. Give a batch as the model takes it, "
            "on its device: a tensor, a tuple of arguments or a dict of keywords."
        ) from error
    return watch.uses


class _Watch(TorchFunctionMode):
    """Notes each operation on a layer's parameters, and whether that layer is the one running."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.owners = _owners(model)
        self.uses: list[_Use] = []
        self.running: list[nn.Module] = []
        for layer in _layers(model):
            layer.register_forward_pre_hook(self._enter, prepend=True)
            layer.register_forward_hook(self._leave)

    def _enter(self, layer: nn.Module, *_: Any) -> None:
        self.running.append(layer)
        self.uses.append(_Use(layer, called=True))

    def _leave(self, *_: Any) -> None:
        self.running.pop()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if _tensors(result):
            for place, tensor in enumerate(_tensors((args, kwargs))):
                layer = self.owners.get(id(tensor))
                if layer and layer not in self.running and _takes_values(func.__name__, place == 0):
                    self.uses.append(_Use(layer, called=False))
        return result


def _tensors(nested: Any) -> list[Tensor]:
    if isinstance(nested, list | tuple | dict):
        parts = nested.values() if isinstance(nested, dict) else nested
        return [tensor for part in parts for tensor in _tensors(part)]
    return [nested] if isinstance(nested, Tensor) else []


class _OneLevel(fx.Tracer):
    """Traces one module's own code, so that a child which cannot be traced spoils no other."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def _traced(module: nn.Module) -> Iterator[_Use]:
    if isinstance(module, Plain):
        yield _Use(module, called=True)
    elif _layers(module):
        try:
            graph = _OneLevel().trace(module)
        except Exception:  # the user's code may raise anything on a symbolic input
            yield from _spelled_out(module)
            return
        owners, parameters = _owners(module), dict(module.named_parameters())
        for node in graph.nodes:
            if node.op == "call_module":
                yield from _traced(module.get_submodule(node.target))
            for place, source in enumerate(node.all_input_nodes):
                held = parameters.get(source.target) if source.op == "get_attr" else None
                if id(held) in owners and _takes_values(_operation(node), place == 0):
                    yield _Use(owners[id(held)], called=False)


def _operation(node: fx.Node) -> str:
    if node.target is getattr:
        return str(node.args[1])
    return getattr(node.target, "__name__", str(node.target))


def _spelled_out(module: nn.Module) -> Iterator[_Use]:
    """The children in the order of their definition, and the reads that the code spells out."""
    for child in module.children():
        yield from _traced(child)
    layers = {name: layer for layer, name in _layers(module).items()}
    for chain in attribute_chains(type(module)):
        for key in {"weight", "bias"} & set(chain):
            path, after = ".".join(chain[: chain.index(key)]), chain[chain.index(key) + 1 :]
            if path in layers and (not after or _takes_values(after[0])):
                yield _Use(layers[path], called=False)

"""Turning a plain net into a noisy one and back, and the two calls a training loop adds."""

import inspect
import pkgutil
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

import bcdl.methods
from bcdl.errors import BcdlError, require, suggest
from bcdl.methods.base import NoisyLayer, total_kl
from bcdl.methods.copying import copy_of, deep_copy
from bcdl.methods.none import NoneLayer
from bcdl.methods.products import Plain, is_transposed_linear
from bcdl.methods.sharing import share_scales
from bcdl.methods.usage import Example, Usage, arguments_of
from bcdl.torch_internals import COMPILED, AttentionProjection, has_forward_hooks, remove_pre_hook

Options = Mapping[str, Any]


def convert(
    net: nn.Module,
    method: str | type[NoisyLayer] = "bayes_compression",
    *,
    layers: str | Iterable[str] | None = None,
    first_layer: Options | None = None,
    per_layer: Mapping[str, Options] | None = None,
    total_steps: int = 1000,
    example_input: Example | None = None,
    **options: Any,
) -> nn.Module:
    """A copy of `net` whose Linear and Conv layers train with `method`, from the same outputs.

    Args:
        net: Any torch module. It is left as it is.
        method: The name of a built-in method, or a subclass of `NoisyLayer`.
        layers: Names, glob patterns or parent modules of the layers to convert; by default all.
        first_layer: Options that differ on the first layer that the net calls.
        per_layer: Options that differ on the layers that each name or pattern matches.
        total_steps: The optimiser steps that training will take, for methods that ramp up.
        example_input: A batch, as a tensor, a tuple or a dict of keywords. It shows in which order
            the layers are called, whose weights are read directly, and which units share a scale.
            Without it, the order is that of definition, the first call shows those units, and a
            net that reads a weight is refused at that call.
        options: The method's own, for every layer.
    """
    require(isinstance(net, nn.Module), f"Pass a torch module, not a {type(net).__name__}.")
    require(not noisy_layers(net), "This model is already converted.")
    kind = method_named(method) if isinstance(method, str) else method
    usage = Usage.of(unwrap(net), example_input)
    options |= {"layers": layers, "first_layer": first_layer, "per_layer": per_layer}
    model = convert_by(usage, unwrap(net), kind, **options)
    require(
        _scaling_layers(model) or not _has_posterior(kind),
        "Every layer to convert has tied or directly read weights, which this method cannot scale "
        "or prune. Choose other layers, or a method such as inverted_dropout.",
    )
    for layer in noisy_layers(model).values():
        layer.total_steps = max(1, total_steps)
    if example_input is not None:
        share_scales(noisy_layers(model), unwrap(net), *arguments_of(example_input))
    elif not isinstance(model, NoisyLayer) and _scaling_layers(model):
        model.register_forward_pre_hook(_watch_first_call, with_kwargs=True)
    return model


def convert_by(
    usage: Usage,
    net: nn.Module,
    kind: type[NoisyLayer],
    /,
    *,
    layers: str | Iterable[str] | None = None,
    first_layer: Options | None = None,
    per_layer: Mapping[str, Options] | None = None,
    **options: Any,
) -> nn.Module:
    """`convert`, for a net whose use of its layers is known."""
    model = copy_of(net)
    plain = {name: module for name, module in model.named_modules() if _convertible(module)}
    for name in usage.exposed & plain.keys():  # whoever reads such a weight expects it unturned
        if is_transposed_linear(plain[name]):
            del plain[name]
    require(plain, "This model has no Linear, Conv1d or Conv2d layer to convert.")

    patterns = ["*"] if layers is None else [layers] if isinstance(layers, str) else layers
    chosen = {name: dict(options) for pattern in patterns for name in _matching(pattern, plain)}
    require(chosen, "layers is empty, so there is nothing to convert.")
    order = [name for name in dict.fromkeys([*usage.order, *plain]) if name in plain]
    chosen.get(order[0], {}).update(kind.first_layer if first_layer is None else first_layer)
    for pattern, special in (per_layer or {}).items():
        for name in _matching(pattern, chosen):
            chosen[name].update(special)

    wrapped = {name: _wrap(kind, name, plain[name], own) for name, own in chosen.items()}
    exposed = usage.exposed & set(chosen) if _has_posterior(kind) else set()
    wrapped |= {name: _wrap(NoneLayer, name, plain[name], {}) for name in exposed}
    for name, layer in wrapped.items():
        layer.is_last = name == usage.order[-1]
    model = _substitute(model, {plain[name]: layer for name, layer in wrapped.items()})
    kind.adapt(model, {name: wrapped[name] for name in order if name in chosen.keys() - exposed})
    for name, layer in wrapped.items():
        if not plain[name].weight.requires_grad:
            layer.hold()
    _close_fused_paths(model)
    return model


def kl(model: nn.Module) -> Tensor:
    """KL(posterior || prior), summed over the model. Divide it by the size of the training set.

    Args:
        model: What `convert` returned.
    """
    return total_kl(_converted(model))


@torch.no_grad()
def constrain(model: nn.Module) -> None:
    """Call after each optimiser step. It caps variances, and moves ramps along.

    Args:
        model: What `convert` returned.
    """
    for layer in _converted(model):
        layer.steps += 1
        if not layer.held:
            layer.constrain()


@torch.no_grad()
def freeze(model: nn.Module, *, prune: bool = True) -> nn.Module:
    """A copy with the net's own classes again, in evaluation mode, and the posterior means.

    Args:
        model: What `convert` returned. A model that was never converted is only copied.
        prune: Whether to zero whatever has reached its method's threshold. Without, the copy gives
            what `model` gives in evaluation.
    """
    return frozen_copy(model, prune)


def frozen_copy(model: nn.Module, prune: bool, shared: Iterable[Tensor] = ()) -> nn.Module:
    """It uses the memory of the `shared` parameters, and so must never change those."""
    model, replacements = unwrap(model), dict[int, Any]()
    for layer in noisy_layers(model).values():
        plain = replacements[id(layer)] = layer.frozen()
        posterior = layer.posterior()
        for key, score in (("weight", posterior.score), ("bias", posterior.bias_score)):
            mean, source = getattr(plain, key), getattr(layer, key)
            if prune and mean is not None and score is not None:
                turned = key == "weight" and is_transposed_linear(plain)
                (mean.T if turned else mean).masked_fill_(score >= layer.threshold, 0)
            # Every module that shares this parameter then gets the same copy.
            if source is not None and not is_transposed_linear(plain) and torch.equal(mean, source):
                setattr(plain, key, replacements.setdefault(id(source), mean))
    replacements = {id(x): nn.Parameter(x.detach(), x.requires_grad) for x in shared} | replacements
    frozen = copy_of(model, replacements).eval()
    for module in frozen.modules():
        remove_pre_hook(module, _watch_first_call)
    return frozen


def _watch_first_call(model: nn.Module, args: Any, kwargs: Any) -> None:
    """A hook by which the first call stands in for the example that `convert` was not given."""
    if torch.compiler.is_compiling():
        return
    plain = freeze(model, prune=False)
    try:
        read = Usage.seen(plain, *deep_copy((args, kwargs))).exposed
    except Exception:  # the call itself will show what is wrong with its arguments
        read = set()
    names = ", ".join(name for name in _scaling_layers(model) if name in read)
    require(
        not names,
        f"The net reads the weights of {names} directly, and would miss their scales and pruning. "
        "Give convert an example_input, or leave those out of layers.",
    )
    share_scales(noisy_layers(model), plain, *deep_copy((args, kwargs)))
    remove_pre_hook(model, _watch_first_call)


def noisy_layers(model: nn.Module) -> dict[str, NoisyLayer]:
    return {name: m for name, m in model.named_modules() if isinstance(m, NoisyLayer)}


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DataParallel, DistributedDataParallel and torch.compile."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    return unwrap(model.get_submodule(COMPILED)) if hasattr(model, COMPILED) else model


def method_named(name: str) -> type[NoisyLayer]:
    """A method is the layer that the module of its name defines."""
    methods: dict[str, Any] = {}
    for entry in pkgutil.iter_modules(bcdl.methods.__path__):
        module = import_module(f"bcdl.methods.{entry.name}")
        for _, member in inspect.getmembers(module, inspect.isclass):
            if member.__name__.lower() == entry.name.replace("_", "") + "layer":
                methods[entry.name] = member
    require(name in methods, f"There is no method {name!r}. {suggest(name, methods)}")
    return methods[name]


def _converted(model: nn.Module) -> list[NoisyLayer]:
    layers = [module for module in model.modules() if isinstance(module, NoisyLayer)]
    require(layers, "This model is not converted. Pass the copy that bcdl.convert returns.")
    return layers


def _has_posterior(kind: type[NoisyLayer]) -> bool:
    """Such a method scales or prunes weights, which only a call of the layer takes into account."""
    return kind.posterior is not NoisyLayer.posterior


def _scaling_layers(model: nn.Module) -> list[str]:
    return [name for name, layer in noisy_layers(model).items() if _has_posterior(type(layer))]


def _convertible(module: nn.Module) -> bool:
    # A subclass with its own forward may compute anything, so it stays as it is.
    forwards = (nn.Linear.forward, nn.Conv1d.forward, nn.Conv2d.forward)
    # So does the projection inside attention, which reads its weight and never calls it.
    usual = type(module).forward in forwards and not isinstance(module, AttentionProjection)
    return usual or is_transposed_linear(module)


def _as_linear(layer: Any) -> nn.Linear:
    linear = nn.Linear(len(layer.weight), layer.nf, device="meta")
    linear.weight = nn.Parameter(layer.weight.detach().T.contiguous(), layer.weight.requires_grad)
    linear.bias = layer.bias
    return linear


def _matching(pattern: str, names: Iterable[str]) -> list[str]:
    found = [n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
    require(found, f"No layer to convert matches {pattern!r}. {suggest(pattern, names)}")
    return found


def _wrap(kind: type[NoisyLayer], name: str, layer: Any, options: Options) -> NoisyLayer:
    known = list(inspect.signature(kind).parameters)[1:]
    for key in options:
        remedy = suggest(key, known) if known else "It takes none."
        require(key in known, f"This method has no option {key!r}. {remedy}")
    place = f"Layer {name or type(layer).__name__}"
    try:
        require(
            isinstance(layer.weight, nn.Parameter) and not nn.parameter.is_lazy(layer.weight),
            "its weight is lazy or computed. Run the net once, and make any parametrisation, "
            "pruning or weight_norm permanent, as prune.remove does. Or leave it out of layers.",
        )
        require(
            not has_forward_hooks(layer),
            "it has a forward hook, which would be lost. Register hooks after converting.",
        )
        noisy = kind(layer if isinstance(layer, Plain) else _as_linear(layer), **options)
        noisy.train(layer.training).stand_for(layer)
    except BcdlError as error:
        raise BcdlError(f"{place}: {error}") from error
    except TypeError as error:
        raise BcdlError(f"{place}: an option has the wrong type in {options}.") from error
    # A net's forward may read in_features and the like.
    for key in getattr(layer, "__constants__", ["nf"]):
        setattr(noisy, key, getattr(layer, key))
    return noisy


def _close_fused_paths(model: nn.Module) -> None:
    """torch's encoder layer may evaluate from its children's weights, unless one has a hook."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            for layer in noisy_layers(module).values():
                layer.register_forward_pre_hook(_do_nothing)


def _do_nothing(*_: Any) -> None:
    pass


def _substitute(model: nn.Module, replacements: Mapping[Any, nn.Module]) -> nn.Module:
    # A module that is used in two places has two names.
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if name and module in replacements:
            model.set_submodule(name, replacements[module])
    return replacements.get(model, model)

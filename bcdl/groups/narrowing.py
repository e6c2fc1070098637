"""Gives a module narrower tensors, in place."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from bcdl.codec.widths import Widths
from bcdl.errors import require
from bcdl.groups.families import stored_tensors

_RECORD = "_bcdl_widths"

# The attributes in which layers repeat the length of an axis of their tensors.
_LENGTHS = {
    0: ("out_features", "out_channels", "num_features", "num_channels", "num_groups", "nx"),
    1: ("in_features", "in_channels", "embedding_dim", "nf"),
}


def narrow(module: nn.Module, widths: Widths) -> ExitStack:
    """Closing the result undoes it. Whatever lacks its full width is left as it is."""
    with ExitStack() as undo:

        def put(owner: nn.Module, name: str, value: Any) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        held, narrower = module.state_dict(keep_vars=True), {}
        for name in widths.kept.keys() & held.keys():
            masks, tensor = widths.masks(name), held[name]
            if all(tensor.shape[n : n + 1] == mask.shape for n, mask in masks.items()):
                narrower[id(tensor)] = _kept(tensor, masks)
        for owner in module.modules():
            own = (
                *owner.named_parameters("", False, False),
                *owner.named_buffers("", False, False),
            )
            changes = [(name, x, narrower[id(x)]) for name, x in own if id(x) in narrower]
            for name, length in _lengths(owner, *changes[0][1:]) if changes else ():
                put(owner, name, length)
            for name, _, tensor in changes:
                put(owner, name, tensor)
        modules = dict(module.named_modules())
        for place, (old, new) in widths.counts.items():
            path, _, name = place.rpartition(".")
            if (
                path in modules
                and is_count(count := vars(modules[path]).get(name))
                and count == old
            ):
                put(modules[path], name, new)
        return undo.pop_all()


def remember(module: nn.Module, widths: Widths) -> None:
    """As plain data, so that the module is copied and pickled without bcdl."""
    if widths.kept:
        vars(module)[_RECORD] = widths.model_dump()


def remembered(module: nn.Module) -> Widths:
    """What `load_into` has removed from it or its parts, less any layer that was since replaced."""
    held, found = stored_tensors(module), Widths()
    for path, part in module.named_modules():
        own = Widths(**vars(part).get(_RECORD, {}))
        prefix = f"{path}." * bool(path)
        for name, axes in own.kept.items():
            shape = held[prefix + name].shape if prefix + name in held else ()
            fitting = [bits * (bits.count("1") == n) for bits, n in zip(axes, shape, strict=False)]
            if any(fitting):
                found.kept.setdefault(prefix + name, fitting)
        for place, counts in own.counts.items():
            found.counts.setdefault(prefix + place, counts)
        found.versions.update(own.versions)
    return found


def is_count(value: object) -> bool:
    return type(value) is int


def version_of(module: nn.Module) -> dict[str, str]:
    """The major version of the library that its class is from, if that has one."""
    library = type(module).__module__.partition(".")[0]
    version = getattr(sys.modules.get(library), "__version__", None)
    return {library: str(version).partition(".")[0]} if version and library != "torch" else {}


def require_same_versions(module: nn.Module, widths: Widths) -> None:
    """Another may split its heads by a count that this one never read."""
    for part in module.modules():
        for library, ours in version_of(part).items():
            theirs = widths.versions.get(library, ours)
            require(
                ours == theirs,
                f"This file's heads were removed under {library} {theirs}, and this is {ours}. "
                f"Use {library} {theirs}, or export it with format=safetensors, at full width.",
            )


def _kept(tensor: Tensor, masks: dict[int, Any]) -> Tensor:
    kept = tensor.detach()
    for axis, mask in masks.items():
        kept = kept.index_select(axis, torch.tensor(mask.nonzero()[0], device=tensor.device))
    return nn.Parameter(kept, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else kept


def _lengths(layer: nn.Module, old: Tensor, new: Tensor) -> Iterator[tuple[str, int]]:
    held = {name: value for name, value in vars(layer).items() if is_count(value)}
    axes = {name: axis for axis, names in _LENGTHS.items() for name in names if axis < old.dim()}
    if held.get("groups", 1) > 1:
        axes |= {"groups": 0, "in_channels": 0}
    elif getattr(layer, "transposed", False):
        axes |= {"in_channels": 0, "out_channels": 1}
    for name in held.keys() & axes.keys():
        yield name, held[name] * new.shape[axes[name]] // old.shape[axes[name]]

"""A weights-only file's tensors, back into the user's own model."""

from collections import deque
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from bcdl.capture.state import dtype_of, shape_of, tensors_of
from bcdl.codec.state import FLOATS, State
from bcdl.codec.widths import Widths
from bcdl.errors import require
from bcdl.groups.narrowing import narrow, remember, remembered, require_same_versions

_REMEDY = "Build the model as it was when it was compressed"


def load_into(state: State, model: nn.Module) -> None:
    """Changes nothing unless every tensor fits. Tensors on the meta device arrive on the CPU."""
    widths = Widths.of(state)
    require_same_versions(model, widths)
    with narrow(model, widths) as undo:
        _load(state, model)
        undo.pop_all()
    remember(model, widths)


def _load(state: State, model: nn.Module) -> None:
    held = model.state_dict(keep_vars=True)
    given = {name: tensor for entry, tensor in tensors_of(state, True) for name in entry.names}
    remedy = f"{_REMEDY}."
    for prefix, part in _hugging_face_parts(model):
        given = _renamed(given, prefix, part)
        remedy = f"{_REMEDY}, with that major version of transformers, which renames tensors."
    if remembered(model).kept:
        remedy = "Another file has narrowed this model. Load this one into a new model."
    _require_fit(given, held, remedy)
    _require_rest_built(model, held)
    if hollow := any(tensor.is_meta for tensor in held.values()):
        # One new tensor for each of the model's, so that its ties stay as they are.
        made = {id(tensor): _like(tensor, given[name]) for name, tensor in held.items()}
        given = {name: made[id(tensor)] for name, tensor in held.items()}
    held.update(given)  # it carries the modules' versions
    try:
        model.load_state_dict(held, assign=hollow)
    except RuntimeError:  # in which torch hides that a large file's tensor could not be decoded
        deque(tensors_of(state), maxlen=0)
        raise


def _require_fit(given: Mapping[str, Tensor], held: Mapping[str, Tensor], remedy: str) -> None:
    tied: dict[int, str] = {}
    for name, ours in held.items():
        require(name in given, f"The model has {name}, which the file lacks. {remedy}")
        theirs = given[name]
        require(
            nn.parameter.is_lazy(ours) or theirs.shape == ours.shape,
            f"{name} has the shape {shape_of(theirs)} in the file, but {shape_of(ours)} in the "
            f"model. {remedy}",
        )
        stored, kind = dtype_of(theirs), dtype_of(ours)
        if stored != kind:
            require(
                {stored, kind} <= {*FLOATS},
                f"{name} holds {stored} in the file, but {kind} in the model. {remedy}",
            )
            # A mask of the lowest float means the same as one of minus infinity.
            usual = theirs[theirs.abs() < torch.finfo(theirs.dtype).max]
            require(
                usual.to(ours.dtype).isfinite().all(),
                f"{name} holds numbers too large for the model's {kind}. "
                f"Load it into a model of {stored}.",
            )
        twin = tied.setdefault(id(ours), name)
        require(
            given[twin] is theirs,
            f"The model ties {name} to {twin}, but the file holds them apart. {remedy}",
        )
    missing = next((name for name in given if name not in held), None)
    require(missing is None, f"The file has {missing}, which the model lacks. {remedy}")


def _require_rest_built(model: nn.Module, held: Mapping[str, Tensor]) -> None:
    """What the state dict leaves out, such as rotary frequencies, only the constructor can make."""
    saved = set(map(id, held.values()))
    for path, module in model.named_modules():
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, tensor in (*own, *vars(module).items()):
            if isinstance(tensor, Tensor) and tensor.is_meta:
                place = f"{path}.{name}".removeprefix(".")
                require(
                    not hasattr(module, "_hf_hook"),
                    f"{place} is offloaded, so loading would not change it. "
                    "Build the model without a device_map, and dispatch it afterwards.",
                )
                require(
                    id(tensor) in saved,
                    f"{place} is on the meta device and in no state dict, so no file can fill it. "
                    "Build the model on a real device, or at least that tensor.",
                )


def _like(ours: Tensor, theirs: Tensor) -> Tensor:
    tensor = theirs.to("cpu" if ours.is_meta else ours.device, ours.dtype, copy=True).contiguous()
    return nn.Parameter(tensor, ours.requires_grad) if isinstance(ours, nn.Parameter) else tensor


def _hugging_face_parts(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from _hugging_face_parts(child, f"{prefix}{name}.")


def _renamed(given: dict[str, Tensor], prefix: str, part: Any) -> dict[str, Tensor]:
    """transformers 5 renamed and merged tensors of many models. Its loader takes the old ones."""
    own = {name.removeprefix(prefix): t for name, t in given.items() if name.startswith(prefix)}
    floats = [tensor.dtype for tensor in own.values() if tensor.is_floating_point()]
    if not floats or _shapes(own) == _shapes(part.state_dict()):
        return given
    try:
        twin, faults = type(part).from_pretrained(
            None,
            config=part.config,
            state_dict=own,
            dtype=reduce(torch.promote_types, floats),
            output_loading_info=True,
        )
    except Exception:  # the caller names a tensor that does not fit
        return given
    found = twin.state_dict(keep_vars=True)
    # The loader also drops and draws some tensors in silence, which changes their count.
    if any(faults.values()) or _numbers(found) != _numbers(own):
        return given
    others = {name: tensor for name, tensor in given.items() if not name.startswith(prefix)}
    return others | {prefix + name: tensor for name, tensor in found.items()}


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: shape_of(tensor) for name, tensor in tensors.items()}


def _numbers(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors.values() if tensor.is_floating_point())

"""Calling any model: its inputs may be a tensor, a tuple, or a dict of keywords."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bcdl.errors import require
from bcdl.graph.weights import Array

Inputs = Tensor | tuple[Any, ...] | dict[str, Any]


def call(model: Callable[..., Any], inputs: Inputs) -> Any:
    if isinstance(inputs, dict):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


def judged(model: Callable[..., Any], inputs: Inputs) -> Tensor:
    """The first tensor of the model's output, which is the one that is judged."""
    output = call(model, inputs)
    if isinstance(output, Tensor):
        return output
    found = next(tensors_in(output), None)
    require(found is not None, f"The model returns a {type(output).__name__}, with no tensor.")
    assert found is not None
    return found


def floating_outputs(model: Callable[..., Any], inputs: Inputs) -> list[Tensor]:
    """The judged output, and then the other floating ones."""
    first, *others = tensors_in(call(model, inputs))
    return [first, *(tensor for tensor in others if tensor.is_floating_point())]


def unpadded(tensor: Tensor, inputs: Inputs) -> Tensor:
    """If it has an entry for each token, only those that the inputs' attention mask keeps."""
    mask = inputs.get("attention_mask") if isinstance(inputs, dict) else None
    if isinstance(mask, Tensor) and tensor.shape[:2] == mask.shape and not mask.all():
        return tensor[mask != 0]
    return tensor


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Those of a tensor, or of tuples, lists, mappings and dataclasses of any depth, in order."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif _is_record(value):
        yield from tensors_in([getattr(value, field.name) for field in fields(value)])


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """The same nesting with each tensor changed. Any mapping becomes a dict."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [map_tensors(change, item) for item in value]
        return getattr(value, "_make", list if isinstance(value, list) else tuple)(items)
    if _is_record(value):
        held = {field.name: getattr(value, field.name) for field in fields(value) if field.init}
        return replace(value, **map_tensors(change, held))
    return value


def _is_record(value: Any) -> bool:
    return is_dataclass(value) and not isinstance(value, type)


def as_array(tensor: Tensor) -> Array:
    """A copy, in float32 at least."""
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.detach().to("cpu", wide).contiguous().numpy().copy()

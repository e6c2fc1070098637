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


def first_output(model: Callable[..., Any], inputs: Inputs) -> Tensor:
    """The one that a task speaks of."""
    return _floats_in(call(model, inputs))[0]


def outputs_for(model: Callable[..., Any], inputs: Inputs) -> list[Tensor]:
    """Every float tensor that it gives. It gets a copy of the inputs, which it may change."""
    copies = map_tensors(torch.clone, inputs)
    originals = {id(x): old for x, old in zip(tensors_in(copies), tensors_in(inputs), strict=True)}
    output = call(model, copies)
    if isinstance(output, Mapping):  # some hand back their dict of inputs, with more in it
        tensors = tensors_in(output)
        output = [x for x in tensors if id(x) not in originals or not x.equal(originals[id(x)])]
    return _floats_in(output)


def _floats_in(output: Any) -> list[Tensor]:
    found = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
    require(found, "The model must give a tensor of floats, such as logits, and gives none.")
    return found


def token_masks(inputs: Inputs) -> list[Tensor]:
    """Which tokens are real, on each side of the model. A decoder's come first."""
    given = inputs[0] if isinstance(inputs, tuple) and inputs else inputs
    if not isinstance(given, Mapping):
        return []
    masks = [given.get("decoder_attention_mask"), given.get("attention_mask")]
    fed = (given.get(key) for key in ("decoder_input_ids", "decoder_inputs_embeds"))
    if masks[0] is None and (tokens := next(tensors_in(list(fed)), None)) is not None:
        masks[0] = tokens.new_ones(tokens.shape[:2])
    return [mask != 0 for mask in tensors_in(masks) if mask.dim() == 2]


def unpadded(outputs: list[Tensor], inputs: Inputs, by_token: bool) -> list[Tensor]:
    """Each that has an entry for each token becomes a batch of the real tokens alone. `by_token`
    says whether the first has. It is the decoder's, and another may be of either side."""
    masks, found = token_masks(inputs), []
    for number, tensor in enumerate(outputs):
        sides = masks * (tensor.dim() == 3) if number else masks[:by_token]
        if fitting := [mask for mask in sides if mask.shape == tensor.shape[:2]]:
            real = torch.stack(fitting).any(0)
            tensor = (tensor.flatten(0, 1) if real.all() else tensor[real])[:, None]
        found.append(tensor)
    return found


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


def first_two(inputs: Inputs) -> Inputs:
    """Of a batch. One example alone might broadcast where it should not."""
    count = len(next(tensors_in(inputs)))
    return map_tensors(lambda x: x[:2] if x.shape[:1] == (count,) else x, inputs)


def _is_record(value: Any) -> bool:
    return is_dataclass(value) and not isinstance(value, type)


def as_array(tensor: Tensor) -> Array:
    """A copy, in float32 at least."""
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.detach().to("cpu", wide).contiguous().numpy().copy()

"""Data as a Python caller gives it, checked against the example input."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from bcdl.capture.calls import Inputs, map_tensors, tensors_in
from bcdl.data.examples import BATCH_FLOATS
from bcdl.data.hugging_face import with_labels_applied
from bcdl.data.spool import Spooled
from bcdl.errors import BcdlError, require

_TARGETS = "labels"  # where Hugging Face's batches keep them
_FLOATS_A_TOKEN = 64  # an integer input is looked up, and becomes a vector
_CHUNK = 256  # examples


def as_inputs(given: Any) -> Inputs:
    """Arrays become tensors, and floats float32, in which a file computes."""
    if isinstance(given, Mapping):
        return {key: _nested(value) for key, value in given.items() if key != _TARGETS}
    if isinstance(given, tuple | list) and any(map(_holds_array, given)):
        return tuple(map(_nested, given))
    return _tensor(given)


def spooled(
    name: str, data: Any, example: Inputs, model: nn.Module, *, labelled: bool, any_shape: bool
) -> Spooled:
    """`name` is that of the argument."""
    split = _pair if labelled else _inputs_alone

    def checked() -> Iterator[tuple[Inputs, Tensor | None]]:
        for batch in _batches(name, data, example, labelled):
            try:
                inputs, targets = split(name, with_labels_applied(model, batch), example)
                inputs, targets = (
                    _like(name, as_inputs(inputs), example, any_shape),
                    _targets(targets),
                )
            except BcdlError:
                raise
            except (TypeError, ValueError, RuntimeError) as error:
                raise BcdlError(
                    f"{name} does not hold batches of numbers: {error}\n"
                    "Give texts as their tokens, classes as integers from 0, and single examples "
                    "through a DataLoader."
                ) from error
            yield from _chunks(name, inputs, targets)

    floats = sum(
        x[0].numel() * (1 if x.is_floating_point() else _FLOATS_A_TOKEN)
        for x in tensors_in(example)
    )
    size = max(8, BATCH_FLOATS // floats)
    source = Spooled.of(checked(), example, min(size, _CHUNK) if any_shape else size)
    require(len(source), f"{name} holds no examples.")
    return source


def _batches(name: str, data: Any, example: Inputs, labelled: bool) -> Iterable[Any]:
    if isinstance(data, Dataset):
        return DataLoader(data, batch_size=_CHUNK, generator=torch.Generator())
    arrays = isinstance(data, tuple | list) and any(hasattr(item, "shape") for item in data)
    # Without labels, a list of tensors is batches, unless the model takes several.
    whole = arrays and (labelled or (isinstance(example, tuple) and len(example) > 1))
    if whole or isinstance(data, Mapping) or hasattr(data, "shape"):
        return [data]
    require(isinstance(data, Iterable), f"{name} must hold examples, not a {type(data).__name__}.")
    return data


def _pair(name: str, batch: Any, example: Inputs) -> tuple[Any, Any]:
    if isinstance(batch, Mapping) and _TARGETS in batch:
        return batch, batch[_TARGETS]
    flat = len(example) + 1 if isinstance(example, tuple) else 2  # as a TensorDataset gives them
    require(
        isinstance(batch, tuple | list) and len(batch) in (2, flat),
        f"{name} must be a pair (inputs, targets), a Dataset of pairs, or batches of them. "
        "Inputs without labels all go in calibration, of which some are held out.",
    )
    return batch[0] if len(batch) == 2 else batch[:-1], batch[-1]


def _inputs_alone(name: str, batch: Any, example: Inputs) -> tuple[Any, None]:
    """A loader may bring its labels along."""
    if not isinstance(batch, tuple | list):
        return batch, None
    if isinstance(example, tuple) and _depth(batch) <= _depth(example):
        return batch[: len(example)], None
    pair = isinstance(example, Tensor) and hasattr(batch[0], "shape") and len(batch) <= 2
    return batch[0] if pair or not isinstance(example, Tensor) else batch, None


def _like(name: str, inputs: Inputs, example: Inputs, any_shape: bool) -> Inputs:
    """Nested as the example is. What is no tensor there, such as a flag, may be left out."""
    if isinstance(example, dict):
        given = inputs if isinstance(inputs, dict) else {}
        lacking = [key for key, x in example.items() if isinstance(x, Tensor) and key not in given]
        require(not lacking, f"example_input has {', '.join(lacking)}, which {name} lacks.")
        unused = [key for key, x in given.items() if isinstance(x, Tensor) and key not in example]
        require(not unused, f"{name} has {', '.join(unused)}, which example_input lacks.")
        inputs = {key: given.get(key, x) for key, x in example.items()}
    elif isinstance(example, tuple) and isinstance(inputs, Tensor):
        inputs = (inputs,)
    found, wanted = ([tuple(x.shape[1:]) for x in tensors_in(each)] for each in (inputs, example))
    fits = [*map(len, found)] == [*map(len, wanted)] if any_shape else found == wanted
    if not (fits and type(inputs) is type(example) and all(x.dim() for x in tensors_in(inputs))):
        shapes = [" and ".join(map(str, each)) or "nothing" for each in (found, wanted)]
        raise ValueError(f"its examples have shape {shapes[0]}, but example_input has {shapes[1]}.")
    return inputs


def _targets(targets: Any) -> Tensor | None:
    if targets is None:
        return None
    tensor = _tensor(targets)
    return tensor.float() if tensor.is_floating_point() else tensor.long()


def _chunks(name: str, inputs: Inputs, targets: Tensor | None) -> Iterator[Any]:
    """In pieces, as a whole data set may come as one batch."""
    count, *others = (len(x) if x.dim() else 0 for x in tensors_in((inputs, targets)))
    for other in others:
        require(
            other == count,
            f"{name} has {count} inputs beside {other} "
            + ("targets." if other == others[-1] and targets is not None else "others.")
            + " Each tensor needs a row for each example.",
        )
    for start in range(0, count, _CHUNK):
        chunk = map_tensors(lambda x, start=start: x[start : start + _CHUNK], (inputs, targets))  # type: ignore[misc]
        finite = all(x.isfinite().all() for x in tensors_in(chunk))
        require(
            finite, f"{name} holds NaN or infinity. Fill such values in, or drop those examples."
        )
        yield chunk


def _holds_array(value: Any) -> bool:
    return hasattr(value, "shape") or next(tensors_in(value), None) is not None


def _depth(value: Any) -> int:
    """Of the tuples and lists around its first item."""
    return 1 + _depth(value[0]) if isinstance(value, tuple | list) and value else 0


def _nested(value: Any) -> Any:
    return _tensor(value) if hasattr(value, "shape") else map_tensors(_tensor, value)


def _tensor(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        value = torch.from_numpy(np.require(np.asarray(value), requirements=("C", "W")))
    return value.detach().float() if value.is_floating_point() else value.detach()

"""Running a model of any float type in float32, in which rounding and checks compute."""

from collections.abc import Iterable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from bcdl.capture.paged import paged, recent
from bcdl.methods.copying import copy_of
from bcdl.torch_internals import Intercept

_CASTS = {Tensor.half: torch.half, Tensor.bfloat16: torch.bfloat16, Tensor.double: torch.double}


def in_float32(model: nn.Module, device: torch.device, shared: Iterable[Tensor] = ()) -> nn.Module:
    """The model itself, if it is so already, and else a copy. That pages the `shared` weights."""
    tensors = [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
    if all(tensor.dtype == torch.float32 and tensor.device == device for tensor in tensors):
        return model
    keep = recent()
    stand_ins = {
        id(x): nn.Parameter(paged(x.detach, x.shape, torch.float32, device, keep), False)
        for x in shared
    }
    return widen(copy_of(model, stand_ins), {tensor.dtype for tensor in tensors}).to(device)


def widen(model: nn.Module, dtypes: set[torch.dtype]) -> nn.Module:
    """In place. Where its forward casts to one of the `dtypes` that it had, float32 stands in."""
    dtypes, forward = dtypes - {torch.float32}, model.forward

    def wide(x: Any) -> Any:
        return torch.float32 if isinstance(x, torch.dtype) and x in dtypes else x

    def call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        function = Tensor.float if _CASTS.get(function) in dtypes else function
        return function(*map(wide, args), **{key: wide(x) for key, x in kwargs.items()})

    @wraps(forward)
    def widened(*args: Any, **kwargs: Any) -> Any:
        with Intercept(call):
            return forward(*args, **kwargs)

    if dtypes:
        model.forward = widened
    return model.float()

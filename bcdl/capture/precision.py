"""Running a model of any float type in float32, in which rounding and checks compute."""

from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bcdl.methods.copying import copy_of

_CASTS = {Tensor.half: torch.half, Tensor.bfloat16: torch.bfloat16, Tensor.double: torch.double}


def in_float32(model: nn.Module, device: torch.device) -> nn.Module:
    """The model itself, if it is so already, and else a copy."""
    tensors = [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
    if all(tensor.dtype == torch.float32 and tensor.device == device for tensor in tensors):
        return model
    return widen(copy_of(model), {tensor.dtype for tensor in tensors}).to(device)


def widen(model: nn.Module, dtypes: set[torch.dtype]) -> nn.Module:
    """In place. Where its forward casts to one of the `dtypes` that it had, float32 stands in."""
    if dtypes := dtypes - {torch.float32}:
        forward = model.forward

        @wraps(forward)
        def widened(*args: Any, **kwargs: Any) -> Any:
            with _AsFloat32(dtypes):
                return forward(*args, **kwargs)

        model.forward = widened
    return model.float()


class _AsFloat32(TorchFunctionMode):
    def __init__(self, dtypes: set[torch.dtype]) -> None:
        super().__init__()
        self.dtypes = dtypes

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def wide(x: Any) -> Any:
            return torch.float32 if isinstance(x, torch.dtype) and x in self.dtypes else x

        function = Tensor.float if _CASTS.get(function) in self.dtypes else function
        return function(*map(wide, args), **{key: wide(x) for key, x in (kwargs or {}).items()})

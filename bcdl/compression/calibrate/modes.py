"""The settings of torch that a forward may change for a while. Coroutines share them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.backends import cuda

_DEVICES, _ATTENTION_KERNELS = ("cpu", "cuda", "mps"), ("flash", "mem_efficient", "math", "cudnn")


class Modes:
    """As they are now."""

    def __init__(self) -> None:
        self.grad = torch.is_grad_enabled()
        self.casts = [(torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in _DEVICES]
        self.kernels = [getattr(cuda, f"{name}_sdp_enabled")() for name in _ATTENTION_KERNELS]

    def restore(self) -> None:
        torch.set_grad_enabled(self.grad)
        for device, (enabled, dtype) in zip(_DEVICES, self.casts, strict=True):
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
        for name, enabled in zip(_ATTENTION_KERNELS, self.kernels, strict=True):
            getattr(cuda, f"enable_{name}_sdp")(enabled)

    def call(self, function: Callable[[], Tensor]) -> Tensor:
        with kept():
            self.restore()
            return function()


@contextmanager
def kept() -> Iterator[None]:
    modes = Modes()
    try:
        yield
    finally:
        modes.restore()

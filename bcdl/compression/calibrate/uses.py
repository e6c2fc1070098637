"""Recognises the calls in which a module multiplies by one of its weights, or looks rows up."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bcdl.capture.paged import Paged
from bcdl.compression.network.base import Key, Runner

Function = Callable[..., Any]

_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
_TRANSPOSED: dict[Function, tuple[str, ...]] = {  # these take the weight as (inputs, outputs)
    **dict.fromkeys((torch.addmm, Tensor.addmm), ("bias", "input", "weight")),
    **dict.fromkeys((torch.matmul, Tensor.matmul, torch.mm, Tensor.mm), ("input", "weight")),
}
_ARGUMENTS: dict[Function, tuple[str, ...]] = {
    F.linear: ("input", "weight", "bias"),
    F.embedding: ("input", "weight"),
    **dict.fromkeys(_CONVOLUTIONS, _CONVOLUTION),
    **_TRANSPOSED,
}


@dataclass(frozen=True)
class Use:
    """One call. A *position* is one vector that it makes: a token's, a pixel's or an example's."""

    key: Key
    function: Function
    arguments: dict[str, Any]
    scales: Tensor | None  # of the columns, as in `Slot`

    @property
    def is_lookup(self) -> bool:
        return self.function is F.embedding

    @property
    def groups(self) -> int:
        return self.arguments.get("groups", 1)

    def by_position(self, output: Tensor) -> Tensor:
        """Something shaped like the call's output, as (positions, outputs)."""
        output = output.movedim(1, -1) if self.function in _CONVOLUTIONS else output
        return output.reshape(-1, output.shape[-1]).float()

    def inputs(self, positions: Tensor) -> Tensor:
        """What the weights multiply at these positions, as (groups, positions, columns)."""
        x = self.arguments["input"].detach()
        if self.function in _CONVOLUTIONS:
            windows = self._windows(x)
            patches = windows[torch.unravel_index(positions, windows.shape[: x.ndim - 1])]
            x = patches.flatten(1).unflatten(1, (self.groups, -1)).transpose(0, 1)
        else:
            x = x.reshape(1, -1, x.shape[-1])[:, positions]
        return x.float() if self.scales is None else x * self.scales

    def _windows(self, x: Tensor) -> Tensor:
        """A view of shape (examples, *positions, channels, *kernel)."""
        kernel = self.arguments["weight"].shape[2:]

        def setting(name: str, usual: int) -> list[int]:
            value = self.arguments.get(name, usual)
            return torch.tensor(0 if isinstance(value, str) else value).expand(len(kernel)).tolist()

        settings = setting("stride", 1), setting("padding", 0), setting("dilation", 1)
        margins: list[int] = []
        cuts = []
        for size, stride, padding, dilation in zip(kernel, *settings, strict=True):
            reach = (size - 1) * dilation
            both = reach if self.arguments.get("padding") == "same" else 2 * padding
            margins = [both // 2, both - both // 2, *margins]
            cuts.append((reach + 1, stride, dilation))
        x = F.pad(x, margins)
        for axis, (span, stride, dilation) in enumerate(cuts, 2):
            x = x.unfold(axis, span, stride)[..., ::dilation]
        return x.movedim(1, 1 + len(kernel))


def held(runner: Runner, key: Key) -> tuple[Tensor, Tensor]:
    """The memory of a runner's weight, with a row for each output, and that of its bias."""
    slot = runner.slots[key]
    weight = getattr(*slot.weight[0])
    bias = getattr(*slot.bias[0]) if slot.bias else weight.new_zeros(0)
    return weight.detach().transpose(0, int(slot.transposed)), bias.detach()


def address(tensor: Tensor) -> int | None:
    """None if it has no memory of its own: a sparse tensor, or one inside `torch.vmap`, with
    which Hugging Face's decoders make their masks."""
    if isinstance(tensor, Paged):
        return -int(tensor.storage_offset()) or id(tensor.page)
    try:
        return tensor.data_ptr()
    except RuntimeError:
        return None


class Recogniser:
    """Knows a runner's weights by their memory, so that a view such as `weight.T` counts."""

    def __init__(self, runner: Runner) -> None:
        self._slots = runner.slots
        self._weights = {key: held(runner, key)[0] for key in runner.slots}
        self._keys = {address(weight): key for key, weight in self._weights.items()}

    def is_weight(self, tensor: Tensor) -> bool:
        return address(tensor) in self._keys

    def __call__(
        self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Use | None:
        if function not in _ARGUMENTS:
            return None
        arguments = dict(zip(_ARGUMENTS[function], args, strict=False)) | kwargs
        weight, x = arguments.get("weight"), arguments.get("input")
        if weight is None or x is None or not self.is_weight(weight):
            return None
        key = self._keys[address(weight)]
        if function in _CONVOLUTIONS:
            plain = x.ndim == weight.ndim
        else:
            plain = weight.ndim == 2 and not x.is_sparse and not {"alpha", "beta"} & set(kwargs)
            weight = weight.T if plain and function in _TRANSPOSED else weight
        known = self._weights[key]
        if plain and x.numel() and (weight.shape, weight.stride()) == (known.shape, known.stride()):
            return Use(key, function, arguments, self._slots[key].scales)
        return None

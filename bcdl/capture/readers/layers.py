"""The torch behind ops that both formats have. Maps are channels first."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bcdl.capture.readers.graph import Call, Function, Rule, Step
from bcdl.errors import require
from bcdl.graph.weights import Array

Sizes = Sequence[int]
Margins = Sequence[tuple[int, int]]  # before and after, for each axis
Module = TypeVar("Module", bound=nn.Module)


class Apply(nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def chain(*parts: Function) -> nn.Module:
    return nn.Sequential(*(part if isinstance(part, nn.Module) else Apply(part) for part in parts))


def plain(function: Function) -> Rule:
    """For an op with no options, which reads all of its inputs."""
    return lambda call: Step(function, call.node.inputs)


def unchanged(x: Tensor) -> Tensor:
    return x


def filled(module: Module, **arrays: Array | None) -> Module:
    """`module` is on the meta device, where making it draws no random numbers."""
    state = {name: torch.tensor(x).float() for name, x in arrays.items() if x is not None}
    module.load_state_dict(state, strict=False, assign=True)
    return module.eval()


def dense(weight: Array, bias: Array | None) -> nn.Module:
    require(weight.ndim == 2, "its weights are no matrix")
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    return filled(layer, weight=np.ascontiguousarray(weight), bias=bias)


def conv(
    weight: Array, bias: Array | None, stride: Sizes, dilation: Sizes, margins: Margins, groups: int
) -> nn.Module:
    rows, columns, *kernel = weight.shape
    require(len(kernel) in (1, 2), "it has more than two axes")
    even = all(before == after for before, after in margins)
    padding = [before * even for before, _ in margins]
    kind: Any = nn.Conv1d if len(kernel) == 1 else nn.Conv2d
    geometry = map(tuple, (kernel, stride, padding, dilation))
    layer = kind(columns * groups, rows, *geometry, groups, bias is not None, device="meta")
    layer = filled(layer, weight=np.ascontiguousarray(weight), bias=bias)
    return layer if even else chain(pad(margins), layer)


def same(lengths: Sizes, kernel: Sizes, stride: Sizes, dilation: Sizes) -> Margins:
    """The padding that gives an output for each stride. An odd one is longer at the end."""
    axes = zip(lengths, kernel, stride, dilation, strict=True)
    totals = (max(0, (n - 1) // s * s + (k - 1) * d + 1 - n) for n, k, s, d in axes)
    return [(total // 2, total - total // 2) for total in totals]


def pad(margins: Margins, mode: str = "constant", value: float | None = None) -> Function:
    """Of the last axes."""
    sides = [int(side) for pair in reversed(margins) for side in pair]
    return partial(functional.pad, pad=sides, mode=mode, value=value)


def pool(
    kind: str, kernel: Sizes, stride: Sizes, margins: Margins, size: Sizes, **options: bool
) -> Function:
    """torch pads both ends alike. So windows may overhang the end, or with a stride of 1 start
    early, and those that are too many are cut off."""
    require(len(kernel) in (1, 2), "it has more than two axes")
    padding = [max(pair) if s == 1 else pair[0] for pair, s in zip(margins, stride, strict=True)]
    starts = [ours - before for ours, (before, _) in zip(padding, margins, strict=True)]
    kept = (..., *(slice(start, start + n) for start, n in zip(starts, size, strict=True)))
    name = f"{kind}_pool{len(kernel)}d"

    def pooled(x: Tensor) -> Tensor:
        axes = zip(x.shape[2:], padding, kernel, stride, size, strict=True)
        short = any((n + 2 * p - k) // s + 1 < wanted for n, p, k, s, wanted in axes)
        y = getattr(functional, name)(x, kernel, stride, padding, ceil_mode=short, **options)
        return y[kept]

    return pooled


def resize(size: Sizes, mode: str, corners: bool) -> Function:
    """`mode` is nearest, nearest-exact or linear."""
    options: Any = {"align_corners": corners} if mode == "linear" else {}
    mode = "bilinear" if mode == "linear" and len(size) == 2 else mode
    return partial(functional.interpolate, size=tuple(size), mode=mode, **options)


def reshape(call: Call) -> Function:
    """To the shape that the runtime found, however the file works that out."""
    batch, *shape = call.result.real.shape or (0,)
    require(batch == call.shape()[0], "it moves numbers between examples")
    return lambda x: x.reshape(len(x), *shape)


def reduction(function: Function, axes: Any, keep: bool) -> Function:
    require(axes is not None, "it mixes the examples of a batch")
    return partial(function, dim=np.ravel(axes).tolist(), keepdim=bool(keep))


def concatenate(call: Call) -> Step:
    axis = call["axis"]
    return Step(lambda *xs: torch.cat(xs, axis), call.node.inputs)


def split(call: Call, axis: int) -> Function:
    sizes = [call.values[key].real.shape[axis] for key in call.node.outputs]
    return partial(torch.split, split_size_or_sections=sizes, dim=axis)


def sliced(call: Call, slices: Sequence[slice]) -> Function:
    """The first slice is the batch's, which stays whole."""
    kept, shaped = (slice(None), *slices[1:]), reshape(call)
    return lambda x: shaped(x[kept])

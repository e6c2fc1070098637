"""The linear map of a wrapped layer, for any weight, and picking out the units that it joins."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bcdl.torch_internals import margins_of, onednn_linear

Plain = nn.Linear | nn.Conv1d | nn.Conv2d

_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_ONEDNN_MULTIPLY_ADDS = 1_500_000  # below this, a call's set-up costs more than it saves


def is_transposed_linear(module: nn.Module) -> bool:
    """Hugging Face's Conv1D is a dense layer that keeps its weight as (inputs, outputs)."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


@dataclass(frozen=True)
class Product:
    spatial_axes: int = 0
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] | str = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1
    padding_mode: str = "zeros"
    margins: tuple[int, ...] = field(default_factory=tuple)  # the padding, as `F.pad` takes it

    @classmethod
    def of(cls, layer: Plain) -> "Product":
        if isinstance(layer, nn.Linear):
            return cls()
        geometry = (layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode)
        return cls(len(layer.stride), *geometry, margins_of(layer))

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self.spatial_axes:
            return F.linear(x, weight, bias)
        conv = F.conv1d if self.spatial_axes == 1 else conv2d
        if self.padding_mode == "zeros":
            return conv(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        padded = F.pad(x, self.margins, self.padding_mode)
        return conv(padded, weight, bias, self.stride, 0, self.dilation, self.groups)

    def along_weight(self, per_input: Tensor, outputs: int) -> Tensor:
        """From (1, inputs, ...) to what broadcasts against the weight: each group of filters reads
        its own inputs."""
        if self.groups == 1:
            return per_input
        by_group = per_input[0].unflatten(0, (self.groups, -1))
        return by_group.repeat_interleave(outputs // self.groups, dim=0)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: tuple[int, ...],
    padding: tuple[int, ...] | int | str,
    dilation: tuple[int, ...],
    groups: int,
) -> Tensor:
    """`F.conv2d` that is safe channels last. There, oneDNN's AVX2 kernel for a strided 1 x 1 filter
    writes past its buffer if there are few channels. Skipping the pixels first gives the same."""
    if weight.shape[2:] == (1, 1) and stride != (1, 1) and padding in (0, (0, 0), "valid"):
        x, stride = x[..., :: stride[0], :: stride[1]], (1, 1)
    return F.conv2d(x, weight, bias, stride, padding, dilation, groups)


def fast_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` of matrices. On AMD, only oneDNN uses AVX-512 for it, and that has no gradient."""
    large = x.numel() * len(weight) >= _ONEDNN_MULTIPLY_ADDS
    suits = _ONEDNN and large and x.is_cpu and x.dtype == torch.float32
    if suits and not (torch.is_grad_enabled() or _overlaps(x) or _overlaps(weight)):
        return onednn_linear(x, weight, bias)
    return F.linear(x, weight, bias)


def _overlaps(matrix: Tensor) -> bool:
    """Whether entries may share memory, as after `expand` or `unfold`. oneDNN forbids that."""
    (inner, length), (outer, _) = sorted(zip(matrix.stride(), matrix.shape, strict=True))
    return inner == 0 or outer < inner * length


def widened(x: Tensor) -> Tensor:
    """At least float32: a half can hold neither a small variance nor a large sum."""
    return x if x.dtype.itemsize >= 4 else x.to(torch.float32)


def taken(x: Tensor, axis: int, places: Tensor) -> Tensor:
    return _along_units(lambda x, axis: x.index_select(axis, places), x, axis)


def spread(x: Tensor, axis: int, places: Tensor, count: int) -> Tensor:
    """Puts taken units back among zeros."""

    def among_zeros(x: Tensor, axis: int) -> Tensor:
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        return x.new_zeros(shape).index_add_(axis, places, x)

    return _along_units(among_zeros, x, axis)


def _along_units(operation: Callable[[Tensor, int], Tensor], x: Tensor, axis: int) -> Tensor:
    """Indexes a map with its units last in memory as a matrix, which is quick and keeps that."""
    if x.dim() < 4 or torch.compiler.is_exporting() or x.stride(axis) > 1:
        return operation(x, axis)
    pixels = x.movedim(axis, -1)
    return operation(pixels.flatten(0, -2), 1).unflatten(0, pixels.shape[:-1]).movedim(-1, axis)

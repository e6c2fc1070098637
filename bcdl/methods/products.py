"""The linear map of a wrapped layer, for any weight: means, variances or samples."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Plain = nn.Linear | nn.Conv1d | nn.Conv2d


@dataclass(frozen=True)
class Product:
    spatial_axes: int = 0
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] | str = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1
    padding_mode: str = "zeros"

    @classmethod
    def of(cls, layer: Plain) -> "Product":
        if isinstance(layer, nn.Linear):
            return cls()
        geometry = (layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode)
        return cls(len(layer.stride), *geometry)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self.spatial_axes:
            return F.linear(x, weight, bias)
        conv = F.conv1d if self.spatial_axes == 1 else conv2d
        if self.padding_mode == "zeros":
            return conv(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        padded = F.pad(x, self._margins(weight.shape[2:]), self.padding_mode)
        return conv(padded, weight, bias, self.stride, 0, self.dilation, self.groups)

    def per_channel(self, vector: Tensor) -> Tensor:
        """One value for each channel, shaped to broadcast against this layer's input or output."""
        return vector.reshape(-1, *[1] * self.spatial_axes)

    def _margins(self, kernel: tuple[int, ...]) -> list[int]:
        """The padding before and after each axis, from the last axis back."""
        if isinstance(self.padding, str):
            spans = [gap * (side - 1) for gap, side in zip(self.dilation, kernel, strict=True)]
            totals = [span if self.padding == "same" else 0 for span in spans]
        else:
            totals = [2 * each for each in self.padding]
        return [margin for total in totals[::-1] for margin in (total // 2, total - total // 2)]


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


def widened(x: Tensor) -> Tensor:
    """At least float32: a half can hold neither a small variance nor a large sum."""
    return x if x.dtype.itemsize >= 4 else x.to(torch.float32)

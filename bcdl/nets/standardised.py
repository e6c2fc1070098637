"""Standardisation as a part of the model, so that its file takes and gives raw values."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from bcdl.capture.calls import first_output
from bcdl.graph.steps import snap

if TYPE_CHECKING:
    from bcdl.data.dataset import Dataset
    from bcdl.data.examples import Examples

Scaling = tuple[Tensor, Tensor]  # a scale and a shift

_SHORTEST_SERIES = 16  # numbered columns that may be samples of one signal
_ALIKE = 10  # their spreads and means differ by less than this many of the least spread
_BATCH_VALUES = 1 << 20


class Standardised(nn.Module):
    """`net(x * scale + shift) * output_scale + output_shift`, or either half of that."""

    scale: Tensor | None
    shift: Tensor | None
    output_scale: Tensor | None
    output_shift: Tensor | None

    def __init__(self, net: nn.Module, inputs: Scaling | None, outputs: Scaling | None) -> None:
        super().__init__()
        self.net = net
        for prefix, scaling in (("", inputs), ("output_", outputs)):
            for name, values in zip(("scale", "shift"), scaling or (None, None), strict=True):
                self.register_buffer(prefix + name, values)
        self.register_load_state_dict_pre_hook(_take_saved_shapes)

    def forward(self, x: Tensor) -> Any:
        if self.scale is not None and self.shift is not None:
            x = x * self.scale + self.shift
        if self.output_scale is None or self.output_shift is None:
            return self.net(x)
        return first_output(self.net, x) * self.output_scale + self.output_shift


def standardised(
    net: nn.Module, dataset: "Dataset", asked: bool | None, pretrained: bool
) -> nn.Module:
    """`net` inside the scaling that the training split calls for, or else `net` itself.

    Unless the user `asked`, that is a table's inputs and a regression's outputs. A `pretrained`
    net gets neither, as it has learned the values as they are.
    """
    if asked is False or (asked is None and pretrained):
        return net
    inputs = _input_scaling(dataset.train) if asked or dataset.signature.columns else None
    outputs = None
    if dataset.task.kind == "regression" and (labels := dataset.train.labels) is not None:
        targets = labels.cpu().double().numpy()
        spread = targets.std(0)
        outputs = _tensors(snap(np.where(spread > 0, spread, 1)), targets.mean(0))
    return Standardised(net, inputs, outputs) if inputs or outputs else net


def _input_scaling(train: "Examples") -> Scaling:
    """For each feature or channel. Both are rounded to what a file stores in about a byte."""
    shape = train.signature.net_shape

    def average(of: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        batches = train.batches(_BATCH_VALUES // int(np.prod(shape)) + 1)
        values = (x.cpu().double().numpy().reshape(len(x), shape[0], -1) for x, _ in batches)
        return np.sum([of(x).mean(2).sum(0) for x in values], 0) / len(train)

    mean = average(lambda x: x)
    spread = np.sqrt(average(lambda x: np.square(x - mean[:, None])))
    spread[spread <= 1e-12 * np.abs(mean)] = 0  # all that rounding leaves of a constant
    flags = average(lambda x: (x != 0) & (x != 1)) == 0
    names = train.signature.feature_names or ["0"] * shape[0]
    for series in _series(names) if len(shape) == 1 else ():
        if _on_one_scale(mean[series], spread[series]):
            spread[series] = np.sqrt(np.mean(spread[series] ** 2) + mean[series].var())
            mean[series], flags[series] = mean[series].mean(), flags[series].all()
    # Divided by its spread, a rare flag would be huge. So would any change in a constant.
    scale = snap(1 / np.where(flags, 1, np.where(spread > 0, spread, np.abs(mean).clip(1))))
    shift = np.where(flags, 0, np.rint(-mean * scale * 8) / 8)
    if np.ptp(scale) == np.ptp(shift) == 0:
        scale, shift = scale[:1], shift[:1]
    return _tensors(*(values.reshape(-1, *[1] * (len(shape) - 1)) for values in (scale, shift)))


def _series(names: Sequence[str]) -> Iterator[list[int]]:
    """Long runs of names that differ only in a number, as t0 to t127 do."""
    stems = [re.sub(r"-?\d+(\.\d+)?", "0", name) for name in names]
    for _, run in groupby(range(len(names)), stems.__getitem__):
        if len(series := list(run)) >= _SHORTEST_SERIES:
            yield series


def _on_one_scale(mean: np.ndarray, spread: np.ndarray) -> bool:
    # The edges of images never vary. Such a series is judged by its livelier half.
    least = spread.min() or np.median(spread)
    return bool(max(spread.max(), np.ptp(mean)) < _ALIKE * least)


def _tensors(scale: np.ndarray, shift: np.ndarray) -> Scaling:
    return torch.tensor(scale, dtype=torch.float32), torch.tensor(shift, dtype=torch.float32)


def _take_saved_shapes(
    module: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: Any
) -> None:
    """Whether all features share one scale depends on the data, which may have changed."""
    for name, own in module.named_buffers(recurse=False):
        if (saved := state.get(prefix + name)) is not None and saved.shape != own.shape:
            setattr(module, name, own.new_empty(saved.shape))

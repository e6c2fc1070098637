"""Steps that suit ONNX Runtime's integer kernels."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from bcdl.capture.calls import as_array
from bcdl.compression.network.base import Key, Network
from bcdl.compression.quantize.grid import row_steps
from bcdl.data.examples import Source
from bcdl.graph.weights import Array, Weights, along_channels

_EXAMPLES, _BATCH = 256, 16
_MOVED = 0.5  # the power of an input's excess that goes into its weights
_OUTLYING = 4  # times the median input; where none is, the product saves its own multiplication
_BIAS_LEVELS = 4096


@torch.no_grad()
def smoothed(network: Network, data: Source) -> tuple[Network, dict[str, Array]]:
    """SmoothQuant (Xiao et al. 2023). The runtime rounds all inputs of a layer to one step, which
    a few large ones set. Those are scaled down, by giving their columns a finer step. With it
    comes, by layer name, what the values were divided by."""
    runner, peaks = network.lean_runner(data.device), dict[Key, Tensor]()

    def record(key: Key, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if len(inputs) == 1 and inputs[0].numel():
            peak = inputs[0].abs().reshape(-1, inputs[0].shape[-1]).amax(0)
            peaks[key] = peak.maximum(peaks.get(key, peak))

    for key, slot in runner.slots.items():
        weights = network.weights[key]
        plain = len(weights.shape) == 2 and weights.step.ndim == 1 and len(slot.weight) == 1
        if slot.linear and plain:
            slot.weight[0][0].register_forward_pre_hook(partial(record, key))
    for inputs, _ in data.at_most(_EXAMPLES).batches(min(_BATCH, data.batch_size)):
        runner(inputs)
    scales = {}
    for key, peak in peaks.items():
        excess = as_array(peak / peak[peak > 0].median()).clip(1)
        if peak.any() and excess.max() > _OUTLYING:
            scales[key] = np.exp2(-np.rint(_MOVED * np.log2(excess)))
    named = {network.origin(key).name: scale for key, scale in scales.items()}
    return network.with_column_steps(scales), named


def by_rows(network: Network, limit: int) -> Network:
    """The same function, in units of a step for each row that keeps it within ±limit."""
    weights = {}
    for key, old in network.weights.items():
        values = old.values
        rows = torch.tensor(values).flatten(1)
        steps = as_array(row_steps(rows, torch.zeros(len(rows)), limit))
        steps = np.where(rows.any(1), steps, steps.max())
        values = values / along_channels(steps, values.ndim)
        step = old.step * along_channels(steps, old.step.ndim)
        bias_step = float(np.abs(old.bias).max(initial=0)) / _BIAS_LEVELS
        weights[key] = Weights(values, step, old.bias, bias_step or 1.0)
    return network.with_weights(weights)

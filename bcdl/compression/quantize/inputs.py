"""What each layer reads, on average over the data."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bcdl.capture.calls import as_array
from bcdl.compression.network.base import Key, Network
from bcdl.data.examples import Source
from bcdl.graph.weights import Array

_EXAMPLES, _BATCH = 1024, 32


class Reading(NamedTuple):
    mean: Array  # of the input that each weight multiplies
    deviation: Array  # likewise
    rms: float  # of all


@torch.no_grad()
def read_inputs(network: Network, data: Source) -> dict[Key, Reading]:
    """For the layers that are called as modules."""
    runner = network.runner(data.device)
    sums: dict[Key, list[Any]] = {}

    def record(key: Key, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        weight: Any = layer.weight
        if len(inputs) != 1 or inputs[0].dim() < weight.dim():
            return
        (x,), rows, totals = inputs, len(network.weights[key].values), []
        # The layer is linear, so the gradient of its summed outputs is the sum of its inputs.
        with torch.enable_grad():
            weight.requires_grad_()
            for power in (x, x.square()):
                outputs = layer.forward(power.sum(0, keepdim=True))
                totals += torch.autograd.grad(outputs.sum(), weight)
            weight.requires_grad_(False)
        found = [torch.stack(totals), len(x) * outputs.numel() / rows, x.square().sum(), x.numel()]
        sums[key] = [a + b for a, b in zip(sums.get(key, [0] * 4), found, strict=True)]

    for key, slot in runner.slots.items():
        if slot.linear:
            slot.weight[0][0].register_forward_pre_hook(partial(record, key))
    for x, _ in network.view(data).at_most(_EXAMPLES).batches(min(_BATCH, data.batch_size)):
        runner(x)
    readings = {}
    for key, (totals, uses, squares, numbers) in sums.items():
        mean, power = as_array(totals.transpose(1, 1 + runner.slots[key].transposed)) / uses
        deviation = (power - mean**2).clip(0) ** 0.5
        readings[key] = Reading(mean, deviation, float(squares / numbers) ** 0.5)
    return readings

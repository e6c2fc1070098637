"""What each layer reads, on average over the data."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bcdl.capture.calls import as_array
from bcdl.compression.subject import Key, Subject
from bcdl.data.examples import Source
from bcdl.graph.weights import Array

_EXAMPLES, _BATCH = 1024, 32


class Reading(NamedTuple):
    mean: Array  # of the input that each weight multiplies
    rms: float


@torch.no_grad()
def read_inputs(subject: Subject, data: Source) -> dict[Key, Reading]:
    """For the layers that have a bias and are called as modules."""
    runner = subject.runner(data.device)
    sums: dict[Key, list[Any]] = {}

    def record(key: Key, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        weight: Any = layer.weight
        if len(inputs) != 1 or inputs[0].dim() < weight.dim():
            return
        (x,), rows = inputs, len(subject.weights[key].bias)
        # The layer is linear, so the gradient of its summed outputs is the sum of its inputs.
        with torch.enable_grad():
            weight.requires_grad_()
            outputs = layer.forward(x.sum(0, keepdim=True))
            (total,) = torch.autograd.grad(outputs.sum(), weight)
            weight.requires_grad_(False)
        found = [total, len(x) * outputs.numel() / rows, x.square().sum(), x.numel()]
        sums[key] = [a + b for a, b in zip(sums.get(key, [0] * 4), found, strict=True)]

    for key, slot in runner.slots.items():
        if slot.linear and slot.bias:
            slot.weight[0][0].register_forward_pre_hook(partial(record, key))
    for x, _ in subject.view(data).at_most(_EXAMPLES).batches(min(_BATCH, data.batch_size)):
        runner(x)
    readings = {}
    for key, (total, uses, squares, numbers) in sums.items():
        mean = as_array(total.transpose(0, 1) if runner.slots[key].transposed else total) / uses
        readings[key] = Reading(mean, float(squares / numbers) ** 0.5)
    return readings

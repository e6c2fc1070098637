"""Counts the multiply-adds of a model and of its narrowed file, and times both."""

from functools import partial
from time import perf_counter

import torch
from torch import nn

from bcdl.capture.calls import Inputs, call, first_two, map_tensors, tensors_in
from bcdl.compression.network.base import Network
from bcdl.groups.families import Structure, stored_tensors, structure_of
from bcdl.tasks.speed import Speed

_TURNS, _SECONDS = (3, 200), 1  # the fewest and the most, and the time that they should fill


def watched(module: nn.Module, example: Inputs) -> tuple[Inputs, Structure]:
    """Two rows of the example are enough, unless they leave a layer out, as a router may."""
    stored = stored_tensors(module)
    for inputs in (first_two(example), example):
        structure = structure_of(module, partial(call, module, map_tensors(torch.clone, inputs)))
        if not any(stored[name].dim() > 1 for name in structure.unused):
            break
    return inputs, structure


@torch.no_grad()
def speed_of(model: Network, small: Network, example: Inputs) -> Speed:
    """The quickest of several calls each, in turns, as other load can only slow one."""
    device = next(tensors_in(example)).device
    modules = [network.runner(device).module for network in (model, small)]
    before, after = (sum(watched(each, example)[1].macs.values()) for each in modules)
    turns: list[list[float]] = []
    while len(turns) < _TURNS[0] or (len(turns) < _TURNS[1] and sum(map(sum, turns)) < _SECONDS):
        turns.append([])
        for module in modules:
            inputs, start = map_tensors(torch.clone, example), perf_counter()
            next(tensors_in(call(module, inputs))).cpu()  # which waits for a GPU
            turns[-1].append(perf_counter() - start)
    slow, fast = (1000 * min(times) for times in zip(*turns, strict=True))
    threads = torch.get_num_threads()
    on = f"{threads} thread{'s' * (threads > 1)}" if device.type == "cpu" else device.type
    return Speed(after / before, (slow, fast), f"torch in float32, on {on}")

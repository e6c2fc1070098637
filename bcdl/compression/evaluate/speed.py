"""What removing groups has gained: multiply-adds by counting, and latency by the clock."""

from functools import partial
from statistics import median
from time import perf_counter
from typing import NamedTuple

import torch

from bcdl.capture.calls import Inputs, call, first_two, map_tensors, tensors_in
from bcdl.compression.network.base import Network
from bcdl.groups.families import structure_of

_TURNS, _SECONDS = (3, 200), 1  # the fewest and the most, and the time that they should fill


class Speed(NamedTuple):
    share: float  # of the multiply-adds
    milliseconds: tuple[float, float]  # before and after
    where: str

    def __str__(self) -> str:
        before, after = self.milliseconds
        return (
            f"It keeps {self.share:.1%} of the multiply-adds. The example took {before:.3g} ms and "
            f"now takes {after:.3g} ms, which is {before / after:.2f}x as fast ({self.where})."
        )


@torch.no_grad()
def speed_of(model: Network, small: Network, example: Inputs) -> Speed:
    """Medians, taken in turns so that a busy machine slows both alike."""
    device = next(tensors_in(example)).device
    modules = [network.runner(device).module for network in (model, small)]
    structures = (structure_of(each, partial(call, each, first_two(example))) for each in modules)
    before, after = (sum(each.macs.values()) for each in structures)
    turns: list[list[float]] = []
    while len(turns) < _TURNS[0] or (len(turns) < _TURNS[1] and sum(map(sum, turns)) < _SECONDS):
        turns.append([])
        for module in modules:
            inputs, start = map_tensors(torch.clone, example), perf_counter()
            next(tensors_in(call(module, inputs))).cpu()  # which waits for a GPU
            turns[-1].append(perf_counter() - start)
    slow, fast = (1000 * median(times) for times in zip(*turns, strict=True))
    threads = torch.get_num_threads()
    on = f"{threads} thread{'s' * (threads > 1)}" if device.type == "cpu" else device.type
    return Speed(after / before, (slow, fast), f"torch in float32, on {on}")

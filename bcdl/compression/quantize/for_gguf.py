"""Which of llama.cpp's grids each tensor gets, and rounding to them without data."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from bcdl.capture.calls import as_array
from bcdl.codec.state import State
from bcdl.compression.network.base import Key, Network
from bcdl.compression.quantize.blocks import EIGHT_BITS, FOUR_BITS, Blocks
from bcdl.compression.quantize.curvature import Curvature
from bcdl.compression.quantize.laplace import rounded
from bcdl.compression.quantize.layer import Layer
from bcdl.errors import require
from bcdl.export.gguf import require_gguf
from bcdl.graph.weights import Weights

if TYPE_CHECKING:
    from bcdl.compression.job import Job


def for_gguf(network: Network) -> Network:
    """Refuses a model that could not be exported. llama.cpp does not round a block's weights to the
    model's type, so neither may the check."""
    require_gguf("runtime=gguf")
    from bcdl.export.gguf.file import Description

    state = network.stored
    assert isinstance(state, State)
    Description.of(state)
    layers = {
        key: layer._replace(
            weight=layer.weight._replace(dtype="float32"),
            bias=layer.bias and layer.bias._replace(dtype="float32"),
        )
        for key, layer in state.layers.items()
    }
    return network.with_stored(replace(state, layers=layers))


def grids(job: "Job") -> dict[Key, Blocks]:
    """The head, which a table may be tied to, loses too much at 4 bits."""
    if job.settings.runtime != "gguf":
        return {}
    state = job.dense.stored
    assert isinstance(state, State)
    usual = FOUR_BITS if job.settings.bits == 4 else EIGHT_BITS
    return {
        key: EIGHT_BITS if "lm_head.weight" in layer.weight.names else usual
        for key, layer in state.layers.items()
    }


def round_to_blocks(job: "Job", network: Network) -> Network:
    require(
        job.settings.max_bytes is None,
        "With runtime=gguf, max_bytes needs text to calibrate on. Give some, or give bits.",
    )
    done = {}
    for key, grid in grids(job).items():
        old = network.weights[key]
        weight, bias = torch.from_numpy(old.real), torch.tensor(old.bias)
        layer = Layer(weight, bias, Curvature.of_diagonal(torch.ones(len(weight))), 0, blocks=grid)
        values, steps, bias, bias_step = rounded(layer, 0, job.limit, 1)
        new = Weights(values.int().numpy(), as_array(steps), as_array(bias), bias_step, grid.levels)
        done[key] = network.stowed(new)
    return network.with_weights(done)

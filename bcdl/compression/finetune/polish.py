"""Training each row's step and bias, while the integers stay.

Error feedback leaves integers that suit one another, so that changing a few only harms. What it
cannot see, a layer at a time, is the best gain and bias for the model's outputs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from bcdl.capture.calls import as_array
from bcdl.codec.shifts import MAX_SHIFT
from bcdl.compression.finetune.objective import FineTuning, Setup, Trainable, outline_of
from bcdl.compression.job import Job
from bcdl.compression.network.base import Network, Runner
from bcdl.compression.quantize.nearest import rounded
from bcdl.graph.steps import snap
from bcdl.graph.weights import Weights, along_channels

# Adam's rates, in steps. The first is how far a row's typical weight moves with its gain.
_GAIN_RATE, _BIAS_RATE = 0.003, 0.1
_LEAST_SIZE = 0.5  # in steps; a row of a few ones would swing too fast
_COARSER_BIASES = 1, 1.15, 1.5, 2  # factors on their step, which win back a few bytes


def polish(job: Job, network: Network) -> Network:
    """Within the limits, or without any, no larger than it was."""
    floats = {
        key: Weights(w.values.astype(np.float32), w.step, w.bias, w.bias_step or 1.0)
        for key, w in network.weights.items()
    }
    run = Polishing(Setup.of(job), network.with_weights(floats), outline_of(network))
    polished = run.trained(job.checkpoint)

    def at(factor: float) -> Network:
        weights = polished.weights.items()
        new = {k: replace(w, step=snap(w.step), bias_step=factor * w.bias_step) for k, w in weights}
        return rounded(polished.with_weights(new), limit=job.limit << MAX_SHIFT)  # none grows

    limits = job.budget.limits
    if not limits.sizes:
        size = len(limits.ranged(network).encode().content)
        limits = replace(limits, most={**limits.most, "max_bytes": size})
    return replace(job.budget, limits=limits).spend(_COARSER_BIASES, at, None)[1]


class Polishing(FineTuning):
    description = "polishing"

    @contextmanager
    def trainable(self, small: Network, runner: Runner) -> Iterator[Trainable]:
        layers = {key: _Layer(old).to(self.train.device) for key, old in small.weights.items()}
        biases = [layer.bias for layer in layers.values() if layer.bias.numel()]
        yield Trainable(
            [
                {"params": [layer.gain for layer in layers.values()], "peak": _GAIN_RATE},
                {"params": biases, "peak": _BIAS_RATE},
            ],
            lambda: {key: layer() for key, layer in layers.items()},
            lambda: {key: layer.weights() for key, layer in layers.items()},
        )


class _Layer(nn.Module):
    q: Tensor
    step: Tensor
    size: Tensor

    def __init__(self, old: Weights) -> None:
        super().__init__()
        self.old = old
        self.register_buffer("q", torch.from_numpy(old.values))
        self.register_buffer("step", torch.tensor(old.spread(old.step)))
        rows = old.values.reshape(len(old.step), -1)
        size = (np.linalg.norm(rows, axis=1) / rows.shape[1] ** 0.5).clip(_LEAST_SIZE)
        self.register_buffer("size", torch.tensor(along_channels(size, old.values.ndim)))
        self.gain = nn.Parameter(torch.zeros_like(self.size))
        self.bias = nn.Parameter(torch.tensor(old.bias / (old.bias_step or 1)))

    def forward(self) -> tuple[Tensor, Tensor]:
        """The weight, with the nearest steps that a file can store, and the bias."""
        step = self.step * (self.gain / self.size).exp()
        fraction, exponent = torch.frexp(step.detach())
        storable = torch.ldexp((16 * fraction).round() / 16, exponent)
        return self.q * (storable + (step - step.detach())), self.bias * self.old.bias_step

    def weights(self) -> Weights:
        """The steps are exact, so that the next round goes on from between two storable ones."""
        old, gain = self.old, as_array((self.gain / self.size).exp())
        step = old.step * along_channels(gain, old.step.ndim)
        return Weights(old.values, step, as_array(self.bias * old.bias_step), old.bias_step)

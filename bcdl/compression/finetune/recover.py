"""Training the floats of a narrowed network, by default to follow the model that it came from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from statistics import median

import numpy as np
import torch
from torch import Tensor, nn

from bcdl.capture.calls import as_array
from bcdl.compression.finetune.norms import Norms, can_normalise
from bcdl.compression.finetune.objective import FineTuning, Setup, Trainable, outline_of
from bcdl.compression.job import Job
from bcdl.compression.network.base import Key, Network, Runner
from bcdl.compression.network.graph import GraphNetwork
from bcdl.graph.limits import MAX_MAGNITUDE
from bcdl.graph.weights import Weights

# Values are in units of this share of their layer's root mean square, so that one rate suits all.
_UNIT = 1e-3
_RATE = 300.0  # over the usual number of a layer's inputs, as Adam moves all of them at once
_NORMALISED_RATE = 25.0  # with BatchNorm put back, where a graph had it
_WARM_UP = 20  # updates of each round, in which Adam learns the gradients' sizes


def recover(job: Job, network: Network) -> Network:
    units = {key: _unit(weights) for key, weights in network.weights.items()}
    start = _rescaled(network, units)
    checkpoint = job.checkpoint and job.checkpoint.with_name("recovering.pt")
    trained = Recovering(Setup.of(job), start, outline_of(network)).trained(checkpoint)
    recovered = _rescaled(trained, {key: 1 / unit for key, unit in units.items()})
    assert job.evaluator
    best = min(network, recovered, key=job.evaluator.smooth)
    if best is network:
        job.notes.append("Fine-tuning did harm, and was undone. Try a lower tune.lr, or more data.")
    return job.follow(best)


class Recovering(FineTuning):
    description = "recovering"

    @contextmanager
    def trainable(self, small: Network, runner: Runner) -> Iterator[Trainable]:
        """An embedding table stays, as the rows that no example reads could not follow."""
        keys = [key for key in small.weights if key not in small.lookups]
        layers = {key: _Layer(small.weights[key]).to(self.train.device) for key in keys}
        parameters = [each for layer in layers.values() for each in layer.parameters()]
        normalises = isinstance(small, GraphNetwork) and can_normalise(small, self.plan)
        inputs = median(small.weights[key].values[0].size for key in keys)
        peak = self.options.lr or (_NORMALISED_RATE if normalises else _RATE / inputs)
        groups = [{"params": [each for each in parameters if each.numel()], "peak": peak}]

        def tensors() -> dict[Key, tuple[Tensor, Tensor]]:
            return {key: layer() for key, layer in layers.items()}

        def weights() -> dict[Key, Weights]:
            return {key: layer.weights() for key, layer in layers.items()}

        if not normalises:
            yield Trainable(groups, tensors, weights)
            return
        norms = Norms(runner, small, self.examples, self.options.batch_size, MAX_MAGNITUDE)
        with norms.applied():
            yield Trainable([*groups, norms.group], tensors, lambda: norms.folded(weights(), False))

    def rate(self, epochs: float) -> float:
        updates = (epochs - self.done / self.plan.parts) * self.plan.steps_an_epoch
        return super().rate(epochs) * min(1, updates / min(_WARM_UP, self.plan.steps_an_epoch / 4))


class _Layer(nn.Module):
    step: Tensor

    def __init__(self, old: Weights) -> None:
        super().__init__()
        self.old, self.bias_unit = old, float(np.median(old.step))
        self.register_buffer("step", torch.tensor(old.spread(old.step)))
        self.values = nn.Parameter(torch.tensor(old.values))
        self.bias = nn.Parameter(torch.tensor(old.bias / self.bias_unit))

    def forward(self) -> tuple[Tensor, Tensor]:
        return self.values * self.step, self.bias * self.bias_unit

    def weights(self) -> Weights:
        bias = as_array(self.bias * self.bias_unit)
        return replace(self.old, values=as_array(self.values), bias=bias)


def _unit(weights: Weights) -> float:
    return _UNIT * float(np.sqrt(np.square(weights.values).mean())) or 1.0


def _rescaled(network: Network, units: dict[Key, float]) -> Network:
    weights = ((key, network.weights[key], unit) for key, unit in units.items())
    return network.with_weights(
        {key: replace(w, values=w.values / unit, step=w.step * unit) for key, w, unit in weights}
    )

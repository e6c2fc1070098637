"""Rounds each layer to a step in proportion to its posterior standard deviation."""

from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np
import torch

from bcdl.compression.job import Job
from bcdl.compression.network.base import Key, Network
from bcdl.compression.prune.posteriors import Posteriors
from bcdl.compression.quantize.grid import MOST_BIAS_LEVELS, row_steps
from bcdl.compression.quantize.inputs import Reading, read_inputs
from bcdl.data.examples import Source
from bcdl.graph.limits import MAX_MAGNITUDE
from bcdl.graph.steps import snap
from bcdl.graph.weights import Array, Weights

# Steps, in posterior standard deviations. The first is the finest that a file can hold.
_FACTORS = [0.0, *(2 ** np.arange(-5.875, 8, 0.125)).tolist()]
_BLIND_FACTOR = 0.25  # without data to choose on
_SHARE = 0.2  # of the tolerance; coarser steps would save little
# In units of a layer's root mean square weight:
_ASSUMED_DEVIATION = 0.1  # where the method has no variance
_LEAST_DEVIATION = 0.02  # multiplicative noise gives the smallest weights none
_SNAPPING = 1.125  # a step may shrink by this factor on its way to the file's grid
_BLIND_BIAS_LEVELS = 4096  # without data, a bias's effect is unknown, so it is kept finely


def round_to_nearest(job: Job, network: Network) -> Network:
    """The paper's method."""
    settings, budget = job.settings, job.budget
    quantizer = Quantizer(job.posteriors, network.shrunk(), job.train)
    by_deviation = partial(quantizer.by_deviation, limit=job.limit)
    if settings.bits is not None:
        found = quantizer.by_width(job.limit)
    elif settings.step is not None:
        job.step, found = settings.step, by_deviation(settings.step)
    else:
        finest = 0 if job.data or budget.limits.sizes else _FACTORS.index(_BLIND_FACTOR)
        job.step, found = budget.spend(_FACTORS[finest:], by_deviation, _SHARE)
    found.require_alive(f"step={job.step}", "Lower the step, or train on more data")
    return found


class Quantizer:
    """Quantises one network, at any coarseness."""

    def __init__(self, posteriors: Posteriors, network: Network, data: Source | None) -> None:
        self.network, self.data = network, data
        self.rms, self.deviations = {}, {}
        for key, weights in network.weights.items():
            values = weights.values
            rms = float(np.sqrt(np.mean(values[values != 0] ** 2))) if values.any() else 1.0
            variances = posteriors.surviving_variances(network, key)
            # The harmonic mean follows the weights that the data pins down most.
            deviation = _ASSUMED_DEVIATION * rms
            if variances is not None:
                deviation = float(np.mean(1 / np.maximum(variances, 1e-30))) ** -0.5
            self.rms[key], self.deviations[key] = rms, max(deviation, _LEAST_DEVIATION * rms)

    @cached_property
    def inputs(self) -> dict[Key, Reading]:
        return {} if self.data is None else read_inputs(self.network, self.data)

    def by_deviation(self, factor: float, limit: int = MAX_MAGNITUDE) -> Network:
        return rounded(self.scaled(self.deviation_steps(factor), limit=limit), self.inputs)

    def deviation_steps(self, factor: float) -> dict[Key, float]:
        return {key: factor * deviation for key, deviation in self.deviations.items()}

    def by_width(self, limit: int) -> Network:
        return rounded(self.scaled(self.width_steps(limit)), self.inputs, limit)

    def width_steps(self, limit: int) -> dict[Key, float]:
        """The steps of least squared error within ±limit. At few bits they clip."""
        layers = (
            (key, torch.tensor(w.values).reshape(1, -1)) for key, w in self.network.weights.items()
        )
        return {key: row_steps(values, torch.zeros(1), limit).item() for key, values in layers}

    def scaled(
        self, steps: Mapping[Key, float], network: Network | None = None, limit: int = MAX_MAGNITUDE
    ) -> Network:
        """The same function, with its values in units of these steps, or of wider ones that keep
        them within ±limit, but not yet rounded. Another `network` must have its own's shapes."""
        network = network or self.network
        weights, heads = {}, network.heads
        for key, old in network.weights.items():
            peak = float(np.abs(old.values).max())
            width = max(steps[key], _SNAPPING * peak / limit) or 1
            step = old.step * width
            # One bias step serves all rows, and each of the model's outputs counts.
            usual = float(step.min() if key in heads else np.median(step))
            if key in self.inputs and step.ndim == 1:  # a weight on an input of the usual size
                bias_step = usual * self.inputs[key].rms
            else:
                levels = max(_BLIND_BIAS_LEVELS, 8 * peak / width)
                bias_step = float(np.abs(old.bias).max(initial=0)) / levels
                bias_step = min(bias_step, usual) if key in heads else bias_step
            new = old.but(step=step, bias_step=bias_step or usual)
            weights[key] = new.mapped(partial(_divided, width))
        return network.with_weights(weights)


def _divided(width: float, values: Array) -> Array:
    return values / width


def rounded(
    network: Network, inputs: Mapping[Key, Reading] | None = None, limit: int = MAX_MAGNITUDE
) -> Network:
    """Integer weights on storable steps, without the units that rounding empties. With `inputs`,
    each bias cancels the mean shift that rounding causes."""
    weights = {}
    for key, old in network.weights.items():
        step = snap(old.step)
        exact = old.values * old.spread(old.step / step)
        values = np.clip(np.rint(exact), -limit, limit).astype(np.int32)
        new = Weights(values, step, old.bias, old.bias_step)
        if inputs and key in inputs and len(old.bias):
            shift = ((new.real - old.real) * inputs[key].mean).reshape(len(values), -1).sum(1)
            new = new.but(bias=old.bias - shift)
        weights[key] = network.stowed(new)
    network = network.with_weights(weights).shrunk()
    return network.with_weights({key: _round_bias(w) for key, w in network.weights.items()})


def _round_bias(weights: Weights) -> Weights:
    finest = float(np.abs(weights.bias).max(initial=0)) / MOST_BIAS_LEVELS
    step = snap(max(weights.bias_step, finest))
    bias = np.rint(weights.bias / step).astype(np.float32) * step
    return weights.but(bias=bias, bias_step=float(step))

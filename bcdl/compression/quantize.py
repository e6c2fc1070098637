"""Rounds each layer to a step in proportion to its posterior standard deviation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bcdl.capture.calls import as_array
from bcdl.capture.module import ProgramModule
from bcdl.compression.prune import Trained
from bcdl.data.examples import Examples
from bcdl.graph import interpreter
from bcdl.graph.limits import MAX_MAGNITUDE
from bcdl.graph.ops import Layer
from bcdl.graph.program import Program
from bcdl.graph.shrink import shrink
from bcdl.graph.steps import snap
from bcdl.graph.weights import Array, FloatWeights, QuantisedWeights, Weights, along_channels

_CALIBRATION_EXAMPLES = 1024
_CALIBRATION_BATCH = 32
# In units of a layer's root mean square weight:
_ASSUMED_DEVIATION = 0.1  # where the method has no variance
_LEAST_DEVIATION = 0.02  # multiplicative noise gives the smallest weights none


class Inputs(NamedTuple):
    """What a layer reads, on average over the data."""

    mean: Array
    rms: float


class Quantizer:
    """Quantises one shrunk program, at any coarseness."""

    def __init__(self, trained: Trained, program: Program, data: Examples | None) -> None:
        self.program = program
        self.inputs = {} if data is None else _measure(program, data)
        self.rms, self.deviations = {}, {}
        for index, layer in program.layers.items():
            values = layer.weights.values
            rms = float(np.sqrt(np.mean(values[values != 0] ** 2))) if values.any() else 1.0
            variances = trained.surviving_variances(layer)
            # The harmonic mean follows the weights that the data pins down most.
            deviation = _ASSUMED_DEVIATION * rms
            if variances is not None:
                deviation = float(np.mean(1 / np.maximum(variances, 1e-30))) ** -0.5
            self.rms[index], self.deviations[index] = rms, max(deviation, _LEAST_DEVIATION * rms)

    def by_deviation(self, factor: float) -> Program:
        return rounded(self.scaled(self.deviation_steps(factor)), self.inputs)

    def deviation_steps(self, factor: float) -> dict[int, float]:
        return {index: factor * deviation for index, deviation in self.deviations.items()}

    def by_width(self, bits: int) -> Program:
        return rounded(self.scaled(self.width_steps(bits)), self.inputs, largest(bits))

    def width_steps(self, bits: int) -> dict[int, float]:
        """The steps of least squared error. At few bits they clip the largest weights."""
        limit, steps = largest(bits), {}
        for index, layer in self.program.layers.items():
            values = layer.weights.values.ravel()
            tried = (np.abs(values).max() or 1) / limit * 2 ** np.arange(0.125, -4, -0.25)
            sample = values[:: len(values) // 65536 + 1]
            misses = [
                np.sum((np.clip(np.rint(sample / s), -limit, limit) * s - sample) ** 2)
                for s in tried
            ]
            steps[index] = float(tried[np.argmin(misses)])
        return steps

    def scaled(self, steps: Mapping[int, float]) -> Program:
        """The same function, with its values in units of these steps but not yet rounded."""
        weights = {}
        for index, layer in self.program.layers.items():
            old = layer.weights
            finest = 1.125 * float(np.abs(old.values).max()) / MAX_MAGNITUDE
            step = old.step * max(steps[index], finest)
            values = old.real / along_channels(step, old.values.ndim)
            if index in self.inputs:  # a bias is a weight on an input of the usual size
                bias_step = float(np.median(step)) * self.inputs[index].rms
            else:
                bias_step = float(np.abs(old.bias).max()) / max(
                    4096, 8 * float(np.abs(values).max())
                )
            weights[index] = FloatWeights(values, step, old.bias, bias_step or float(step.min()))
        return self.program.with_weights(weights)


def largest(bits: int | None) -> int:
    return MAX_MAGNITUDE if bits is None else 2 ** (bits - 1) - 1


def rounded(
    program: Program, inputs: Mapping[int, Inputs] | None = None, limit: int = MAX_MAGNITUDE
) -> Program:
    """Integer weights on storable steps, without the units that rounding empties. With `inputs`,
    each bias cancels the mean shift that rounding causes."""
    weights = {}
    for index, layer in program.layers.items():
        old = layer.weights
        step = snap(old.step)
        exact = old.real / along_channels(step, old.values.ndim)
        new = QuantisedWeights(
            np.clip(np.rint(exact), -limit, limit).astype(np.int32), step, old.bias, old.bias_step
        )
        if inputs:
            new = replace(new, bias=old.bias - _mean_shift(layer, new, inputs[index].mean))
        weights[index] = new
    program = shrink(program.with_weights(weights))
    return program.with_weights({i: _round_bias(op.weights) for i, op in program.layers.items()})


def _round_bias(weights: Weights) -> Weights:
    step = snap(max(weights.bias_step, float(np.abs(weights.bias).max()) / 2**22))
    bias = np.rint(weights.bias / step).astype(np.float32) * step
    return replace(weights, bias=bias, bias_step=float(step))


def _mean_shift(layer: Layer, new: Weights, mean_input: Array) -> Array:
    change = FloatWeights(new.real - layer.weights.real, np.ones(1, np.float32), 0 * new.bias)
    shift = interpreter.apply(replace(layer, weights=change), mean_input[None])
    return shift.reshape(len(new.bias), -1).mean(1)


@torch.no_grad()
def _measure(program: Program, data: Examples) -> dict[int, Inputs]:
    module = ProgramModule(program).to(data.device)
    sample = data.as_stored().subset(slice(0, None, len(data) // _CALIBRATION_EXAMPLES + 1))
    moments: dict[torch.nn.Module, Tensor] = {}

    def record(node: torch.nn.Module, inputs: tuple[Tensor]) -> None:
        (x,) = inputs
        moments[node] = moments.get(node, 0) + torch.stack([x.sum(0), (x * x).sum(0)]) / len(sample)

    for index in program.layers:
        module.nodes[index].register_forward_pre_hook(record)
    for x, _ in sample.batches(_CALIBRATION_BATCH):
        module(x)
    found = {index: as_array(moments[module.nodes[index]]) for index in program.layers}
    return {i: Inputs(mean, float(np.sqrt(square.mean()))) for i, (mean, square) in found.items()}

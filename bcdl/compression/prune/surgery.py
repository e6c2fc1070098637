"""Scores a network's groups by its Laplace posterior, and refits what remains of it."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bcdl.capture.calls import as_array
from bcdl.compression.calibrate import lockstep
from bcdl.compression.calibrate.batches import regrouped
from bcdl.compression.calibrate.calibration import batches_for
from bcdl.compression.calibrate.fisher import measure
from bcdl.compression.calibrate.probes import Probes
from bcdl.compression.calibrate.refit import refit
from bcdl.compression.calibrate.uses import held
from bcdl.compression.job import Job
from bcdl.compression.network.base import Key, Network, Runner
from bcdl.compression.prune.saliency import Independent, Reader, Surgeon, ranked
from bcdl.compression.quantize.layer import MAX_COLUMNS, Layer, damp
from bcdl.graph.weights import Array
from bcdl.groups.families import Axis, Family
from bcdl.progress import progress


class Surgery:
    """`axes` gives each reader's key, and its axis in `Weights`. `exact` runs the model itself."""

    @torch.no_grad()
    def __init__(self, job: Job, exact: Runner, axes: Mapping[Axis, tuple[Key, int]]) -> None:
        assert job.data
        assert job.evaluator
        self.exact, self.axes, self.seed = exact, axes, job.seed
        self.device = job.data.train.device
        self.batches = regrouped(list(batches_for(job, job.dense)), exact)
        probes = Probes(exact, self.batches, job.evaluator.criterion)
        self.effects = measure(exact, job.dense.lookups, self.batches, probes, job.seed)

    def ranked(self, network: Network, family: Family) -> tuple[list[int], Array]:
        return ranked(len(family), [self._reader(network, family, x) for x in family.readers])

    @torch.no_grad()
    def refitted(self, masked: Network) -> Network:
        """Each layer in turn, so that its outputs, or the stream that it adds them to, are the
        model's again. Its zeroed columns stay so."""
        runner, done = masked.runner(self.device), {}
        keys = [key for key, effect in self.effects.items() if effect.emphasis]
        for key in keys:  # the refit sees an input times its scale
            slot, weight = runner.slots[key], held(runner, key)[0]
            read = weight.any(0).flatten() * self._scales(key, weight.flatten(1))
            runner.slots[key] = slot._replace(scales=read)
        generator = torch.Generator().manual_seed(self.seed)
        with closing(lockstep.layers(runner, self.exact, self.batches, keys)) as layers:
            for key, stops in progress(layers, "Refitting", len(keys), "layer"):
                (weight, bias), effect = held(runner, key), self.effects[key]
                scales = self._scales(key, weight.flatten(1))
                layer = Layer(weight.flatten(1) / scales, bias, effect.rows, effect.bias)
                layer = refit(layer, stops, effect.emphasis, generator)
                weight.copy_((layer.weight * scales).view_as(weight))
                bias.copy_(layer.bias)
                old = masked.weights[key]
                values = as_array(weight) / old.spread(old.step)
                done[key] = replace(old, values=values, bias=as_array(bias))
        return masked.with_weights(done)

    def _scales(self, key: Key, weight: Tensor) -> Tensor:
        scales = self.exact.slots[key].scales
        return torch.ones_like(weight[0]) if scales is None else scales

    def _reader(self, network: Network, family: Family, axis: Axis) -> Reader:
        (key, number), places = self.axes[axis], torch.from_numpy(family.places[axis])
        real, effect = network.weights[key].real, self.effects[key]
        weight = torch.tensor(real.astype(np.float32), device=self.device).flatten(1)
        weight /= self._scales(key, weight)
        width = weight.shape[1]
        if number == 1 and effect.columns and width <= MAX_COLUMNS:
            entries = torch.arange(width).view(real.shape[1], -1)[places].flatten(1)
            columns = damp(effect.columns.dense()[None], effect.doubt, 1)[0]
            return Surgeon(weight, effect.rows, columns, entries)
        inputs = effect.columns.diagonal if effect.columns else 1 / width
        losses = (effect.rows.diagonal[:, None] * weight.square() * inputs / 2).view(real.shape)
        return Independent(losses.movedim(number, 0).flatten(1).sum(1).cpu()[places].sum(1))

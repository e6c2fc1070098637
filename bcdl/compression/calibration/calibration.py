"""Measures a subject once, and then refits and rounds it in one pass for any price."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Generic

import numpy as np
import torch

from bcdl.capture.calls import Inputs, as_array, map_tensors
from bcdl.compression.calibration import lockstep, search
from bcdl.compression.calibration.batches import regrouped
from bcdl.compression.calibration.effects import measure
from bcdl.compression.calibration.forecast import Forecast
from bcdl.compression.calibration.layer import Layer, damp
from bcdl.compression.calibration.probes import Probes
from bcdl.compression.calibration.refit import refit
from bcdl.compression.calibration.rounding import rounded
from bcdl.compression.calibration.search import S
from bcdl.compression.calibration.uses import held
from bcdl.compression.subject import Key, Runner
from bcdl.errors import require
from bcdl.graph.limits import MAX_MAGNITUDE
from bcdl.graph.weights import QuantisedWeights
from bcdl.progress import progress
from bcdl.tasks.task import Task

_USUAL_DIVERGENCE = 0.01  # nats: 1% of perplexity, or a few tenths of a point of accuracy
# But at most this share of what the outputs say about the inputs, or a model that is seldom sure,
# or seldom says yes, could be replaced by a constant.
_USUAL_SHARE = 0.02
# An embedding or a row of logits is used as a whole, so the errors of its entries partly cancel.
_WIDE, _WIDE_DIVERGENCE = 128, 0.05  # entries, and nats for each
_RESOLVED = 1e-6  # nats; a smaller divergence is lost in float32
_PRUNED = 0.2  # a layer with this share of exact zeros keeps them
_LARGE = 2_000_000  # weights; a pass then takes long, so searches settle for less
_PATHS = 8  # of the beam search, which saves 3% of a small file and doubles the time

# Gets a layer's key and a way to round that layer at any price, and says what is kept.
Chooser = Callable[[Key, Callable[[float], QuantisedWeights]], QuantisedWeights]


class Calibration(Generic[S]):
    """Its results have `QuantisedWeights` within ±limit, and are shrunk. A price is in nats of
    divergence for each nat of the file."""

    @torch.no_grad()
    def __init__(
        self,
        subject: S,
        batches: Iterable[Inputs],
        task: Task | None,
        device: torch.device,
        seed: int = 0,
        limit: int = MAX_MAGNITUDE,
    ) -> None:
        self.subject, self.device, self.seed, self.limit = subject, device, seed, limit
        self._size = sum(weights.values.size for weights in subject.weights.values())
        given = [map_tensors(lambda x: x.to(device), batch) for batch in batches]
        require(given, "calibration holds no inputs. Give it a few hundred.")
        self._exact = subject.runner(device)
        self._batches = regrouped(given, self._exact)
        probes = Probes(self._exact, self._batches, task)
        self._effects = measure(self._exact, subject.lookups, self._batches, probes, seed)
        self._forecast = Forecast(limit)
        for key, effect in self._effects.items():
            self._forecast.add(key, self._layer(key), effect)
        # What is allowed when there is no budget.
        wide = torch.as_tensor(probes.losses[0].variances).numel() >= _WIDE
        usual = _WIDE_DIVERGENCE if wide else _USUAL_DIVERGENCE
        self.usual_divergence = min(usual, max(_USUAL_SHARE * probes.information, _RESOLVED))

    def price(self, divergence: float) -> float:
        """The price that is foreseen to give this divergence. It costs no pass."""
        return self._forecast.price(divergence)

    def rounded(self, price: float, quick: bool = False) -> S:
        """At a price of 0, the steps are the finest that the limit allows. `quick` leaves out the
        beam search, which is wasted on weights that will be tuned."""
        return self._pass(lambda _, at: at(price), quick)

    def within_bytes(self, max_bytes: int) -> S:
        """Its file fits, and nearly fills the budget. If none fits, it is the smallest found."""
        slack = 0.02 if self._size > _LARGE else 0.01
        return search.fill(self._pass, self._forecast.bytes, max_bytes, self._overhead(), slack)

    def within(self, loss: Callable[[S], float], allowed: float) -> S:
        """About the smallest whose `loss` is at most `allowed`, or else the one that came nearest.
        The loss should be about 0 for the subject itself, and be judged on other inputs."""
        effort = (2, 0.5) if self._size > _LARGE else (6, 0.8)
        start = self.usual_divergence / 2  # the forecast errs on the hopeful side
        return search.coarsest(lambda d: self.rounded(self.price(d)), loss, allowed, start, *effort)

    @torch.no_grad()
    def _pass(self, choose: Chooser, quick: bool = False) -> S:
        paths = 1 if quick or self._size > _LARGE else _PATHS
        runner, done = self.subject.runner(self.device), {}
        with progress(None, "Rounding", self._size, "weight") as bar:
            bar.unit_scale = True
            with closing(self._layers(runner)) as layers:
                for key, layer in layers:
                    new = done[key] = choose(key, partial(self._round, key, layer, paths))
                    for memory, array in zip(held(runner, key), (new.real, new.bias), strict=True):
                        memory.copy_(torch.from_numpy(array))
                    bar.update(new.values.size)
        return self.subject.with_weights(done).shrunk()

    def _layers(self, runner: Runner) -> Generator[tuple[Key, Layer]]:
        """Those that cannot be refitted come first, so that the others make up for them too. Each
        is refitted to what `runner` holds by then."""
        pending = [key for key, effect in self._effects.items() if effect.emphasis]
        yield from ((key, self._sketched(key)) for key in self._effects if key not in pending)
        generator = torch.Generator().manual_seed(self.seed)
        with closing(lockstep.layers(runner, self._exact, self._batches, pending)) as layers:
            for key, stops in layers:
                pending.remove(key)
                emphasis = self._effects[key].emphasis
                yield key, refit(self._layer(key), stops, emphasis, generator)
        yield from ((key, self._sketched(key)) for key in pending)  # no longer reached

    def _layer(self, key: Key) -> Layer:
        (weight, bias), effect = held(self._exact, key), self._effects[key]
        weight = weight.flatten(1)
        pruned = int(weight.count_nonzero()) <= (1 - _PRUNED) * weight.numel()
        return Layer(weight, bias, effect.rows, effect.bias, kept=weight != 0 if pruned else None)

    def _sketched(self, key: Key) -> Layer:
        """With the curvature of its columns as it was measured in the exact model."""
        layer, effect = self._layer(key), self._effects[key]
        if effect.columns is None:
            return layer
        columns = damp(effect.columns.dense()[None], effect.doubt, layer.density)
        return replace(layer, columns=columns)

    def _round(self, key: Key, layer: Layer, paths: int, price: float) -> QuantisedWeights:
        values, steps, bias, bias_step = rounded(layer, price, self.limit, paths)
        shape = self.subject.weights[key].values.shape
        whole = values.to("cpu", torch.int32).numpy().reshape(shape)
        return QuantisedWeights(whole, as_array(steps), as_array(bias), bias_step)

    def _overhead(self) -> int:
        """The bytes of the file that are no layer's."""
        zero, one = np.int32(0), np.ones(1, np.float32)
        empty = {
            key: QuantisedWeights(np.full(old.values.shape, zero), one, 0 * old.bias, 1.0)
            for key, old in self.subject.weights.items()
        }
        content, layer_bytes = self.subject.with_weights(empty).shrunk().encode()
        return len(content) - sum(layer_bytes)

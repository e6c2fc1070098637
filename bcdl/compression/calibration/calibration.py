"""One pass of refitting and rounding, and the searches that fit it to a budget."""

from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from math import inf
from typing import Generic, TypeVar

import numpy as np
import torch

from bcdl.capture.calls import Inputs, as_array, map_tensors
from bcdl.compression.calibration import lockstep
from bcdl.compression.calibration.batches import regrouped
from bcdl.compression.calibration.effects import measure
from bcdl.compression.calibration.forecast import Forecast, Steering
from bcdl.compression.calibration.probes import Probes
from bcdl.compression.calibration.refit import refit
from bcdl.compression.calibration.rounding import Layer, damp, rounded
from bcdl.compression.calibration.uses import held
from bcdl.compression.subject import Key, Subject
from bcdl.errors import require
from bcdl.graph.limits import MAX_MAGNITUDE
from bcdl.graph.weights import QuantisedWeights
from bcdl.progress import progress
from bcdl.tasks.task import Task

_USUAL_DIVERGENCE = 0.01  # nats: 1% of perplexity, or a few tenths of a point of accuracy
# But at most this share of what the outputs say about the inputs, or a model that is seldom sure,
# or seldom says yes, could be replaced by a constant.
_USUAL_SHARE = 0.02
_RESOLVED = 1e-6  # nats; a smaller divergence is lost in float32
_PRUNED = 0.2  # a layer with this share of exact zeros keeps them
_HELD_OUT = 8  # one batch in so many judges the default, and is not fitted to
_LARGE = 2_000_000  # weights; a pass then takes long, so a search settles for less
_PATHS = 8  # of the beam search, which saves 3% of a small file and doubles the time
_MOST_PASSES = 12
_MOST_LEAP = 8.0

S = TypeVar("S", bound=Subject)
# Gets a layer's key and a way to round that layer at any price, and says what is kept.
Chooser = Callable[[Key, Callable[[float], QuantisedWeights]], QuantisedWeights]


class Calibration(Generic[S]):
    """Measures a subject once, and then rounds it for any price or budget. The results have
    `QuantisedWeights` within ±limit, and are shrunk. A price is in nats of divergence for each
    nat of the file."""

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
        given = [map_tensors(lambda x: x.to(device), batch) for batch in batches]
        require(given, "calibration holds no inputs. Give it a few hundred.")
        self._exact = subject.runner(device)
        self._batches = regrouped(given, self._exact)
        self._probes = Probes(self._exact, self._batches, task)
        generator = torch.Generator().manual_seed(seed)
        self._effects = measure(
            self._exact, subject.lookups, self._batches, self._probes, generator
        )
        self._forecast = Forecast(limit)
        for key, effect in self._effects.items():
            self._forecast.add(key, self._layer(key), effect)
        self._size = sum(weights.values.size for weights in subject.weights.values())

    @property
    def usual_divergence(self) -> float:
        """What is allowed when there is no budget."""
        return min(_USUAL_DIVERGENCE, max(_USUAL_SHARE * self._probes.information, _RESOLVED))

    def price(self, divergence: float) -> float:
        """The price that is foreseen to give this divergence. It costs no pass."""
        return self._forecast.price(divergence)

    def rounded(self, price: float, quick: bool = False) -> S:
        """At a price of 0, the steps are the finest that the limit allows. `quick` leaves out the
        beam search, which is wasted on weights that will be tuned."""
        return self._pass(lambda _, at: at(price), range(len(self._batches)), quick)

    def within_bytes(self, max_bytes: int) -> S:
        """Its file fits, and nearly fills the budget. If none fits, it is the smallest found."""
        slack = 0.02 if self._size > _LARGE else 0.01
        forecast, aim = self._forecast.bytes, (1 - slack / 2) * max_bytes
        budget, fitting, smallest = aim - self._overhead(), (0, None), (inf, self.subject)
        for number in range(_MOST_PASSES):
            steering = Steering(forecast, budget)
            found = self._pass(steering, range(len(self._batches)))
            size = len(found.encode().content)
            stuck = size == fitting[0] or size == smallest[0]
            if fitting[0] < size <= max_bytes:
                fitting = (size, found)
            if size < smallest[0]:
                smallest = (size, found)
            if stuck or fitting[0] >= (1 - (number + 1) * slack) * max_bytes:
                break
            forecast, budget = steering.learnt, steering.spent + aim - size
        return fitting[1] or smallest[1]

    def within(self, loss: Callable[[S], float], allowed: float) -> S:
        """About the smallest whose `loss` is at most `allowed`, or else the one that came nearest.
        The loss should be about 0 for the subject itself, and be judged on other inputs."""
        return self._search(loss, allowed, self.usual_divergence, range(len(self._batches)))

    def faithful(self, divergence: float | None = None) -> S:
        """About the smallest within this divergence, on inputs that it was not fitted to."""
        divergence = divergence or self.usual_divergence
        every = range(len(self._batches))
        judged = every[min(_HELD_OUT // 2, len(every) - 1) :: _HELD_OUT]
        fitted = [number for number in every if number not in judged] or every
        loss = partial(self.divergence, batches=[self._batches[number] for number in judged])
        return self._search(loss, divergence, divergence / 2, fitted)

    @torch.no_grad()
    def divergence(self, other: Subject, batches: Iterable[Inputs]) -> float:
        """Of its outputs from the subject's, in nats for each answer."""
        runners, total, count = (other.runner(self.device), self._exact), 0.0, 0
        for inputs in batches:
            inputs = map_tensors(lambda x: x.to(self.device), inputs)
            ours, theirs = (self._probes.rows(runner.outputs(inputs), inputs) for runner in runners)
            total += len(ours[0]) * self._probes.divergence(ours, theirs)
            count += len(ours[0])
        return total / count

    def _search(
        self, loss: Callable[[S], float], allowed: float, foreseen: float, fitted: Collection[int]
    ) -> S:
        """Takes the loss to be in proportion to the foreseen divergence, and bisects if not."""
        passes, near = (2, 0.5) if self._size > _LARGE else (6, 0.8)
        passed, failed, best = 0.0, inf, (inf, self.subject)
        for number in range(1, _MOST_PASSES + 1):
            price = self.price(foreseen)
            found = self._pass(lambda _, at: at(price), fitted)  # noqa: B023
            lost = loss(found)
            if lost <= allowed or (not passed and lost < best[0]):
                best = (lost, found)
            passed, failed = (foreseen, failed) if lost <= allowed else (passed, foreseen)
            if passed and (
                number >= passes or passed > near * failed or 0 < near * allowed <= lost <= allowed
            ):
                break
            leap = (1 + near) / 2 * allowed / lost if lost > 0 else _MOST_LEAP
            foreseen *= min(max(leap, 1 / _MOST_LEAP), _MOST_LEAP)
            if not passed < foreseen < failed:
                foreseen = (
                    (passed * failed) ** 0.5
                    if passed and failed < inf
                    else 2 * passed or failed / 2
                )
        return best[1]

    @torch.no_grad()
    def _pass(self, choose: Chooser, fitted: Collection[int], quick: bool = False) -> S:
        paths = 1 if quick or self._size > _LARGE else _PATHS
        runner, generator = (
            self.subject.runner(self.device),
            torch.Generator().manual_seed(self.seed),
        )
        done: dict[Key, QuantisedWeights] = {}
        bar = progress(None, "Rounding", self._size, "weight")
        bar.unit_scale = True

        def settle(key: Key, stops: lockstep.Stops | None = None) -> None:
            layer, effect = self._layer(key), self._effects[key]
            if stops:
                layer = refit(layer, stops, effect.emphasis, generator)
            if layer.columns is None and effect.columns:
                columns = damp(effect.columns.dense()[None], effect.doubt, layer.density)
                layer = replace(layer, columns=columns)
            done[key] = weights = choose(key, partial(self._round, key, layer, paths))
            for memory, array in zip(held(runner, key), (weights.real, weights.bias), strict=True):
                memory.copy_(torch.from_numpy(array))
            bar.update(weights.values.size)

        with bar:
            for key, effect in self._effects.items():
                if not effect.emphasis:
                    settle(key)
            batches = {number: self._batches[number] for number in fitted}
            keys = [key for key in self._effects if key not in done]
            with closing(lockstep.layers(runner, self._exact, batches, keys)) as layers:
                for key, stops in layers:
                    settle(key, stops)
            for key in keys:
                if key not in done:  # only held-out inputs reach it
                    settle(key)
        return self.subject.with_weights(done).shrunk()

    def _layer(self, key: Key) -> Layer:
        (weight, bias), effect = held(self._exact, key), self._effects[key]
        weight = weight.flatten(1)
        pruned = int(weight.count_nonzero()) <= (1 - _PRUNED) * weight.numel()
        return Layer(weight, bias, effect.rows, effect.bias, kept=weight != 0 if pruned else None)

    def _round(self, key: Key, layer: Layer, paths: int, price: float) -> QuantisedWeights:
        values, steps, bias, bias_step = rounded(layer, price, self.limit, paths)
        whole = (
            values.to("cpu", torch.int32).numpy().reshape(self.subject.weights[key].values.shape)
        )
        return QuantisedWeights(whole, as_array(steps), as_array(bias), bias_step)

    def _overhead(self) -> int:
        """The bytes of the file that are no layer's."""
        empty = {
            key: QuantisedWeights(
                np.zeros(w.values.shape, np.int32), np.ones(1, np.float32), 0 * w.bias, 1.0
            )
            for key, w in self.subject.weights.items()
        }
        content, layer_bytes = self.subject.with_weights(empty).shrunk().encode()
        return len(content) - sum(layer_bytes)

"""Measures a model once, and then refits and rounds its network in one pass for any price."""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from bcdl import __version__
from bcdl.capture.calls import Inputs, as_array, tensors_in
from bcdl.codec.state import State
from bcdl.compression.calibrate import lockstep
from bcdl.compression.calibrate.batches import regrouped
from bcdl.compression.calibrate.fisher import Effect, measure
from bcdl.compression.calibrate.forecast import Forecast, Steering
from bcdl.compression.calibrate.journal import Journal
from bcdl.compression.calibrate.probes import Probes
from bcdl.compression.calibrate.refit import refit
from bcdl.compression.evaluate.criterion import Criterion
from bcdl.compression.job import Job
from bcdl.compression.network.base import Key, Network, Runner
from bcdl.compression.quantize.blocks import Blocks
from bcdl.compression.quantize.columns import rounded_by_columns
from bcdl.compression.quantize.curvature import typical
from bcdl.compression.quantize.for_gguf import grids
from bcdl.compression.quantize.laplace import rounded
from bcdl.compression.quantize.layer import Layer, damp, widest
from bcdl.compression.search import search
from bcdl.graph.limits import MAX_MAGNITUDE
from bcdl.graph.weights import Weights
from bcdl.progress import progress

_SHARE = 0.4  # of the tolerance
_DIVERGENCES = [0, *(2 ** np.arange(-18, 2, 1 / 6)).tolist()]  # that are foreseen, in nats
_FIRST_DIVERGENCE = 0.005
_EXAMPLES = 1024  # of data whose size was chosen for tuning; more add little
_FEWEST_BATCHES, _LARGEST_BATCH = 8, 64
_PRUNED = 0.2  # a layer with this share of exact zeros keeps them
_LARGE = 2_000_000  # weights; a pass then takes long, so searches settle for less
_PATHS = 8  # of the beam search, which saves 3% of a small file and doubles the time

# Gets a layer's key and a way to round that layer at any price, and says what is kept.
Chooser = Callable[[Key, Callable[[float], Weights]], Weights]


def calibrate(job: Job, network: Network) -> Network:
    """It follows the model itself, and so also makes up for what earlier stages removed."""
    assert job.evaluator
    settings, batches = job.settings, batches_for(job, network)
    calibration = Calibration(
        network,
        job.followed,
        batches,
        job.evaluator.criterion,
        job.seed,
        job.limit,
        grids(job),
        job.journal,
    )
    if unreached := [network.origin(key).name for key in calibration.unreached]:
        job.notes.append(
            f"No input reached {', '.join(unreached)}. Such layers keep 5 bits a weight, unchecked."
        )
    if settings.max_bytes and len(settings.limits) == 1:
        return calibration.within_bytes(job.budget.limits.room(network))
    # Coarser steps would not shrink a GGUF.
    finest = (settings.bits or settings.runtime == "gguf") and settings.max_error_increase is None
    tries, near = (2, 0.5) if calibration.is_large else (6, 0.8)
    effort = {"start": _FIRST_DIVERGENCE, "tries": tries, "near": near}
    return job.budget.spend(_DIVERGENCES, calibration.at, None if finest else _SHARE, **effort)[1]


def batches_for(job: Job, network: Network) -> Iterable[Inputs]:
    assert job.data
    examples = job.data.train
    if examples.labelled or job.tunes:
        examples = examples.at_most(_EXAMPLES)
    size = min(examples.batch_size, _LARGEST_BATCH, -(-len(examples) // _FEWEST_BATCHES))
    return (inputs for inputs, _ in network.view(examples).batches(size))


class Calibration:
    """`model` has the shapes of `network`. Results have integers within ±limit, and are shrunk. A
    price is in nats of divergence for each nat of the file. Layers in `blocks` have that grid. What
    a long calibration has done is kept in `folder`, and is not done again."""

    @torch.no_grad()
    def __init__(
        self,
        network: Network,
        model: Network,
        batches: Iterable[Inputs],
        criterion: Criterion,
        seed: int = 0,
        limit: int = MAX_MAGNITUDE,
        blocks: Mapping[Key, Blocks] | None = None,
        folder: Path | None = None,
    ) -> None:
        self.network, self.seed, self.limit, self.blocks = network, seed, limit, blocks or {}
        self.device = torch.as_tensor(criterion.losses[0].variances).device
        self._size = sum(weights.size for weights in network.weights.values())
        self.is_large = self._size > _LARGE
        self._exact = model.lean_runner(self.device)
        self._batches = regrouped(list(batches), self._exact)
        layers = chain(*(each.weights.values() for each in dict.fromkeys((model, network))))
        inputs = (as_array(tensor) for tensor in tensors_in(self._batches))
        arrays = chain(inputs, (x for each in layers for x in (each.values, each.step, each.bias)))
        facts = __version__, seed, limit, self.blocks, criterion.task
        self._journal = Journal(folder if self.is_large else None).given(arrays, *facts)

        def measured() -> dict[Key, Effect]:
            probes = Probes(self._exact, self._batches, criterion)
            return measure(self._exact, network.lookups, self._batches, probes, seed)

        self._effects = self._journal.effects(self._exact, measured)
        self.unreached = [key for key, x in self._effects.items() if not x.reached]
        self._forecast = Forecast(limit)
        for key, effect in self._effects.items():
            self._forecast.add(key, self._layer(key), effect)

    def at(self, divergence: float) -> Network:
        """At the price that is foreseen to give this divergence. At 0, the steps are the finest
        that the limit allows."""
        price = self._forecast.price(divergence)
        return self._pass(lambda _, at: at(price))

    def within_bytes(self, max_bytes: int) -> Network:
        """Its file fits, and nearly fills the budget. If none fits, it is the smallest."""
        forecast, overhead = self._forecast.bytes, self._overhead()

        def steered(aim: float) -> Network:
            nonlocal forecast
            found = self._pass(steering := Steering(forecast, aim - overhead))
            forecast = steering.learnt  # the next pass starts from what this one found
            return found

        def used(network: Network) -> float:
            return len(network.encode().content) / max_bytes

        near = 0.98 if self.is_large else 0.99
        aims = (max_bytes * np.linspace(0, 2, 2001)).tolist()
        start = (1 + near) / 2 * max_bytes
        return search(aims, steered, used, start=start, near=near, tries=4)[1]

    @torch.no_grad()
    def _pass(self, choose: Chooser) -> Network:
        runner, done = self.network.lean_runner(self.device), {}
        journal = self._journal.given(())
        with progress(None, "Rounding", self._size, "weight") as bar:
            bar.unit_scale = True
            with closing(self._layers(runner)) as layers:
                for key, layer in layers:
                    at = partial(self._round, journal, key, cache(layer))
                    done[key] = self.network.stowed(choose(key, at))
                    del at, layer  # before the next one takes as much
                    runner.load(key, done[key])
                    bar.update(done[key].size)
        return self.network.with_weights(done).shrunk()

    def _layers(self, runner: Runner) -> Generator[tuple[Key, Callable[[], Layer]]]:
        """Those that cannot be refitted come first, so that the others make up for them too. Each
        is refitted to what `runner` holds by then."""
        pending = [key for key, effect in self._effects.items() if effect.emphasis]
        yield from (
            (key, partial(self._sketched, key)) for key in self._effects if key not in pending
        )
        with closing(lockstep.layers(runner, self._exact, self._batches, pending)) as layers:
            for key, stops in layers:
                pending.remove(key)
                yield key, partial(self._refitted, key, stops, self.seed + len(pending))
        yield from ((key, partial(self._sketched, key)) for key in pending)  # no longer reached

    def _refitted(self, key: Key, stops: lockstep.Stops, seed: int) -> Layer:
        generator = torch.Generator().manual_seed(seed)  # its own, as a resumed pass skips some
        return refit(self._layer(key), stops, self._effects[key].emphasis, generator)

    def _layer(self, key: Key) -> Layer:
        old, effect, scales = self.network.weights[key], self._effects[key], self._scales(key)
        weight, bias = (torch.from_numpy(x).float() for x in (old.real, old.bias.copy()))
        weight, bias = weight.flatten(1).contiguous().to(self.device), bias.to(self.device)
        weight = weight if scales is None else weight / scales
        layer = Layer(weight, bias, effect.rows, effect.bias, coarsest=effect.coarsest)
        if key in self.blocks:
            return replace(layer, blocks=self.blocks[key])
        kept = weight != 0
        lacks_rows = key not in self.network.lookups and not kept.any(1).all()
        pruned = lacks_rows or int(kept.count_nonzero()) <= (1 - _PRUNED) * kept.numel()
        return replace(layer, kept=kept) if pruned else layer

    def _scales(self, key: Key) -> torch.Tensor | None:
        return self._exact.slots[key].scales

    def _sketched(self, key: Key) -> Layer:
        """With the curvature of its columns as it was measured in the exact model."""
        layer, effect = self._layer(key), self._effects[key]
        if (columns := effect.columns) is None:
            return layer
        if len(columns.rest) > widest(self._size):
            return replace(layer, wide=columns.plus(effect.doubt * typical(columns.diagonal)))
        return replace(layer, columns=damp(columns.dense()[None], effect.doubt, layer.density))

    def _round(
        self, journal: Journal, key: Key, layer: Callable[[], Layer], price: float
    ) -> Weights:
        return journal.weights(key, price, lambda: self._rounded(key, layer(), price))

    def _rounded(self, key: Key, layer: Layer, price: float) -> Weights:
        paths = 1 if self.is_large else _PATHS
        # A graph, a width and a runtime each need the integers as they are.
        free = isinstance(self.network.stored, State) and self.limit == MAX_MAGNITUDE
        way = rounded_by_columns if free and not self.blocks else rounded
        values, steps, bias, bias_step = way(layer, price, self.limit, paths)
        old = self.network.weights[key]
        if (scales := self._scales(key)) is not None:
            steps = torch.outer(steps, scales[:: old.block[1]])
        whole = values.to("cpu", torch.int32).numpy().reshape(old.shape)
        levels = layer.blocks.levels if layer.blocks else ()
        return Weights(whole, as_array(steps), as_array(bias), bias_step, levels)

    def _overhead(self) -> int:
        """The bytes of the file that are no layer's."""
        zero, one = np.int32(0), np.ones(1, np.float32)
        empty = {
            key: Weights(np.broadcast_to(zero, old.shape), one, 0 * old.bias, 1.0)
            for key, old in self.network.weights.items()
        }
        content, layer_bytes = self.network.with_weights(empty).shrunk().encode()
        return len(content) - sum(layer_bytes)

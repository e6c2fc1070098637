"""Quantisation-aware training against the loss plus a price on the coded size."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from math import log

import numpy as np
from torch import Tensor

from bcdl.codec import LARGEST_TILE
from bcdl.compression.finetune import steering
from bcdl.compression.finetune.integers import Rules, TrainableIntegers
from bcdl.compression.finetune.norms import Norms, with_row_steps
from bcdl.compression.finetune.objective import FineTuning, Setup, Trainable, began_from, outline_of
from bcdl.compression.finetune.tiles import tileable_share, tiled
from bcdl.compression.job import Job
from bcdl.compression.limits import Limits, spelled
from bcdl.compression.network.base import Network, Runner
from bcdl.compression.prune.channels import narrowed
from bcdl.compression.quantize.nearest import Quantizer, rounded
from bcdl.compression.search import search

# The first step is this many posterior standard deviations, within these multiples of the layer's
# root mean square weight.
_START_DEVIATIONS, _START_RMS = 3, (0.3, 3)
_TRAVEL, _RATES = 100, (0.03, 0.3)  # the usual rate is _TRAVEL / updates, within these
# Likewise the least rate of weights that fit targets, which have further to go.
_FITTING_TRAVEL, _FITTING_RATES = 275, (0.04, 0.08)
_WEIGHT_RATE, _WIDTH_RATE = 0.7, 0.1  # of the weights and of the steps' logs, against the usual
_NORMALISED_WIDTH_RATE = 0.02  # rows then follow the price too, and both at full rate overshoot
_NORMALISED_ROUNDS = 10  # at least; the last tenth fits biases and steps as the file stores them
_TRIM_FROM = 0.8  # of the run; what is cut by then can still be made up for

_TRIALS_A_RUN = 8  # a trial of tiles has the epochs of the run over this
_WORTH_TILING = 0.25  # of the nonzeros must be in layers that take tiles
_HEAD_START = 0.05  # of the untiled cost: its trial begins with weights that were trained for it
_LASTING = 0.5  # about this share of a trial's size would be left after the whole run
_NATS = 3  # of the file, for one of the sum that retraining takes for its size

Start = tuple[Network, list[float]]  # in units of its steps, and its outline


def retrain(job: Job, network: Network) -> Network:
    """A run steers its price to the limits. Without one on size, the search finds the price."""
    setup, limits, usual = Setup.of(job), job.budget.limits, job.settings.tune.rate_weight
    start = _best_start(job, setup, network)

    def at(price: float) -> Network:
        run = Retraining(setup, *start, price, limits, learns_steps=not job.settings.step)
        return run.rounded(run.trained(job.checkpoint))

    if limits.sizes:
        return at(usual)
    if job.settings.max_error_increase is None:
        return search([usual / 25, usual / 5, usual], at, job.budget.used, start=usual, tries=1)[1]
    return search([usual * 2 ** (n / 2) for n in range(-16, 16)], at, job.budget.used)[1]


def _best_start(job: Job, setup: Setup, network: Network) -> Start:
    """The side of the tiles grows while a short run gives the better trade of loss and size."""
    settings, options = job.settings, job.settings.tune

    @cache
    def start(side: int) -> Start:
        small = (tiled(network, side) if side > 1 else network).shrunk()
        quantizer = Quantizer(job.posteriors, small, job.train)
        if settings.bits is not None:
            steps = quantizer.width_steps(job.limit)
        else:
            steps = quantizer.deviation_steps(settings.step or _START_DEVIATIONS)
            for key, rms in () if settings.step else quantizer.rms.items():
                steps[key] = min(max(steps[key], _START_RMS[0] * rms), _START_RMS[1] * rms)
        scaled = quantizer.scaled(steps)
        return with_row_steps(scaled) if options.normalise else scaled, outline_of(small)

    @cache
    def cost(side: int) -> float:
        short = replace(setup, options=replace(options, epochs=-(-options.epochs // _TRIALS_A_RUN)))
        trial = Retraining(short, *start(side), options.rate_weight, Limits(), not settings.step)
        size = len(trial.rounded(trial.trained(None)).encode().content)
        excess = max(_LASTING * size - (settings.max_bytes or 0), 0)  # bytes in a budget are free
        return trial.loss + options.rate_weight / _NATS * log(256) * excess / len(trial.train)

    # Tiles save the file's bytes, and neither flash nor multiply-adds.
    for_bytes = settings.limits.keys() <= {"max_bytes"} and not options.mac_weight
    free = options.tile is None and settings.max_error_increase is None
    if not (for_bytes and free and tileable_share(network.shrunk()) >= _WORTH_TILING):
        return start(options.tile or 1)
    sides = range(1, LARGEST_TILE + 1)
    if job.checkpoint and job.checkpoint.exists():
        for side in (side for side in sides if began_from(start(side)[1], job.checkpoint)):
            return start(side)
    for side in sides[:-1]:
        if cost(side + 1) >= cost(side) + _HEAD_START * abs(cost(side)) * (side == 1):
            return start(side)
    return start(LARGEST_TILE)


class Retraining(FineTuning):
    description = "fine-tuning"

    def __init__(
        self,
        setup: Setup,
        start: Network,
        outline: list[float],
        price: float,
        limits: Limits,
        learns_steps: bool,
    ) -> None:
        rounds = _NORMALISED_ROUNDS if setup.options.normalise else 1
        super().__init__(setup, start, outline, price, steering.ROUNDS if limits.most else rounds)
        self.limits, self.learns_steps = limits, learns_steps
        self.updates = self.plan.epochs * self.plan.steps_an_epoch
        if "max_macs" in limits.most:  # for a weight that is used as often as the average
            self.run |= {"mac_price": price / 2, "macs": []}

    def rounded(self, network: Network) -> Network:
        return rounded(network, limit=self.setup.limit)

    @contextmanager
    def trainable(self, small: Network, runner: Runner) -> Iterator[Trainable]:
        options, rounds, start, count = self.options, self.plan.rounds, self.start, len(self.train)
        normalises = options.normalise and self.done + 1 <= (1 - 1 / _NORMALISED_ROUNDS) * rounds
        rate = float(np.clip(_TRAVEL / self.updates, *_RATES))
        fitting_rate = float(np.clip(_FITTING_TRAVEL / self.updates, *_FITTING_RATES))
        macs = start.macs
        usual_uses = macs / sum(weights.values.size for weights in start.weights.values())
        width_rate = _NORMALISED_WIDTH_RATE if options.normalise else _WIDTH_RATE
        rules = Rules(
            hard=(self.done + 0.5) / rounds >= 1 - options.rounded_share or self.done + 1 == rounds,
            price=self.run["price"] / count,
            use_price=self.run.get("mac_price", 0) / usual_uses / count,
            limit=self.setup.limit,
            pace=width_rate * rate * self.learns_steps,
            hides_small=normalises,
        )
        layers = TrainableIntegers(small, rules, self.train.device)

        def price_of_macs() -> Tensor:
            sizes = [small.positions(key) * size for key, size in layers.soft_sizes().items()]
            return options.mac_weight * sum(sizes[1:], sizes[0]) / macs

        peak = options.lr or max(_WEIGHT_RATE * rate, fitting_rate * (self.setup.distill < 1))
        groups = [{"params": [layers.q], "peak": peak}]
        penalty = price_of_macs if options.mac_weight else None
        if not normalises:
            yield Trainable(groups, layers, layers.weights, penalty)
            return
        norms = Norms(runner, small, self.examples, options.batch_size, rules.limit)
        with norms.applied():
            yield Trainable(
                [*groups, norms.group],
                layers,
                lambda: norms.folded(layers.weights(), storable=rules.hard),
                penalty,
            )

    def finish(self, terms: list[float], began: float) -> str:
        word = super().finish(terms, began)
        run, rounds, most = self.run, self.plan.rounds, self.limits.most
        if not most:
            return word
        limits = self.limits if self.done == rounds else self.limits.rough
        used = limits.used(ranged := limits.ranged(self.rounded(self.network)))
        if limits.sizes:
            size = min(limits.sizes.values())
            run["sizes"].append(size * limits.fullness(ranged, used))
            run["price"] *= steering.correction(run["sizes"], size, rounds)
        if "max_macs" in most:
            run["macs"].append(max(used["max_macs"], 1))
            run["mac_price"] *= steering.correction(run["macs"], most["max_macs"], rounds)
        if "max_ram" in most:
            first = run.setdefault("first_ram", used["max_ram"])
            allowed = steering.ram_allowed(first, most["max_ram"], self.done / rounds)
            if used["max_ram"] > allowed:
                self.network = narrowed(self.network, allowed, limits, self.rounded)
        if self.done >= _TRIM_FROM * rounds:
            self.network = steering.trimmed(self.network, limits, self.setup.limit)
        return f"{word}, {spelled(used)}"

"""BatchNorm behind a graph's hidden layers, for one round of tuning.

Without it a deep net bears only a low learning rate, and a row cannot change its precision apart
from its gain. The round ends by folding it away, so weights remain all the state there is.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bcdl.capture.calls import as_array
from bcdl.compression.network.base import Key, Network, Runner
from bcdl.data.examples import Source
from bcdl.errors import require
from bcdl.graph.steps import snap
from bcdl.graph.weights import Weights
from bcdl.training import team
from bcdl.training.trainer import Plan

_RATE = 0.005  # Adam's, for the log of a gain and for a shift in standard deviations
_BATCHES, _AMPLE = 4, 1024  # the sample has so many batches, or small examples
_LEAST_BATCH = 8  # the statistics of fewer are mostly noise
_SHORTEST_ROW = 32
_EPSILON = 1e-8
_LARGEST_CHANGE = 4  # of a step, in one round; a row that has just emptied would ask for any


def normalisable(network: Network) -> list[Key]:
    """The hidden layers that have a step for each row, to fold a gain into."""
    weights, heads = network.weights.items(), network.heads
    return [key for key, w in weights if len(w.step) > 1 and key not in heads]


def with_row_steps(network: Network) -> Network:
    """Gives them to the hidden layers whose rows are long enough to pay for one."""
    weights, heads = dict(network.weights), network.heads
    for key, old in weights.items():
        if old.values[0].size >= _SHORTEST_ROW and key not in heads:
            weights[key] = replace(old, step=np.resize(old.step, len(old.values)))
    return network.with_weights(weights)


def can_normalise(network: Network, plan: Plan) -> bool:
    enough = min(len(plan.examples), plan.batch_size) >= _LEAST_BATCH * team.size()
    return enough and bool(normalisable(network))


def check_normalises(network: Network, examples: int, batch_size: int) -> None:
    require(
        normalisable(with_row_steps(network)),
        f"tune.normalise is for hidden layers with BatchNorm, or whose units have {_SHORTEST_ROW} "
        "weights or more. This model has none. Leave tune.normalise out.",
    )
    require(
        min(examples, batch_size) >= _LEAST_BATCH * team.size(),
        f"tune.normalise needs {_LEAST_BATCH} examples or more in each process's batch. Raise "
        "tune.batch_size, give more data, or leave tune.normalise out.",
    )


class Norms:
    """It starts as the identity, on a sample of `examples`, for integers within `limit`."""

    def __init__(
        self,
        runner: Runner,
        network: Network,
        examples: Source,
        batch_size: int,
        limit: int,
    ) -> None:
        self.runner, self.keys, self.limit = runner, normalisable(network), limit
        order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(0))
        count = max(_BATCHES * batch_size, min(_AMPLE, examples.batch_size))
        self.sample = examples.subset(order[:count].to(examples.device))
        self.start = self._measured(network.weights, lambda key, y: y)
        self.changes = {
            key: nn.Parameter(mean.new_zeros(2, len(mean))) for key, (_, mean) in self.start.items()
        }
        self.group = {"params": list(self.changes.values()), "peak": _RATE}

    @contextmanager
    def applied(self) -> Iterator[None]:
        with self._behind_each(self._normalised):
            yield

    @torch.no_grad()
    def folded(self, weights: Mapping[Key, Weights], storable: bool) -> dict[Key, Weights]:
        """Weights that give without the norms what `weights` give with them. `storable` steps
        lose what a gain has moved by less than their grid."""
        found = dict(weights)
        for key, (spread, mean) in self._measured(weights, self._normalised).items():
            old, (gain, shift) = weights[key], self._affine(key)
            wanted = as_array(gain / spread).clip(1 / _LARGEST_CHANGE, _LARGEST_CHANGE)
            step = snap(old.step * wanted) if storable else old.step * wanted
            bias = (old.bias - as_array(mean)) * (step / old.step) + as_array(shift)
            bias_step = old.bias_step * float(np.median(step) / np.median(old.step))
            found[key] = replace(old, step=step, bias=bias.astype(np.float32), bias_step=bias_step)
        return found

    def _affine(self, key: Key) -> tuple[Tensor, Tensor]:
        (spread, mean), (log_gain, shift) = self.start[key], self.changes[key]
        return spread * log_gain.exp(), torch.addcmul(mean, spread, shift)

    def _normalised(self, key: Key, y: Tensor) -> Tensor:
        return F.batch_norm(y, None, None, *self._affine(key), training=True, eps=_EPSILON)

    @torch.no_grad()
    def _measured(
        self, weights: Mapping[Key, Weights], passed_on: Callable[[Key, Tensor], Tensor]
    ) -> dict[Key, tuple[Tensor, Tensor]]:
        """The standard deviation and the mean of each row's output."""
        found: dict[Key, tuple[Tensor, Tensor]] = {}

        def measure(key: Key, y: Tensor) -> Tensor:
            variance, mean = torch.var_mean(y, [0, *range(2, y.dim())], correction=0)
            found[key] = (variance + _EPSILON).sqrt(), mean
            return passed_on(key, y)

        tensor = partial(torch.tensor, dtype=torch.float32, device=self.sample.device)
        for key, old in weights.items():
            whole = replace(old, values=np.rint(old.values).clip(-self.limit, self.limit))
            self.runner.place(key, tensor(whole.real), tensor(old.bias))
        with self._behind_each(measure):
            self.runner(self.sample.batch(slice(None))[0])
        return found

    @contextmanager
    def _behind_each(self, change: Callable[[Key, Tensor], Tensor]) -> Iterator[None]:
        def hook(key: Key, layer: nn.Module, inputs: Any, y: Tensor) -> Tensor:
            return change(key, y)

        with ExitStack() as stack:
            for key in self.keys:
                ((layer, _),) = self.runner.slots[key].weight
                stack.enter_context(layer.register_forward_hook(partial(hook, key)))
            yield

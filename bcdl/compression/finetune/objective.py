"""What retraining and polishing share, as objectives of the one trainer.

Each round shrinks the network, trains what is left, and writes the result back into the original
shapes. Those weights and a price are all the state there is, so a checkpoint is small, and rounds
get cheaper as units die.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bcdl.capture.calls import Inputs, map_tensors
from bcdl.compression.evaluate.criterion import Criterion
from bcdl.compression.evaluate.reference import Reference
from bcdl.compression.job import Job
from bcdl.compression.network.base import Key, Network, Runner
from bcdl.compression.settings import Tuning
from bcdl.errors import require
from bcdl.graph.weights import Weights
from bcdl.methods.dropout import keep_mask
from bcdl.methods.products import widened
from bcdl.training import checkpoint as checkpoints
from bcdl.training import trainer
from bcdl.training.optimizer import Optimizer
from bcdl.training.schedules import Cosine
from bcdl.training.trainer import Objective, Plan

_DEAD_BELOW = 0.15  # a row or column with no larger |q| has settled at zero
_FEWEST_UPDATES = 4  # in a round, as Adam starts anew in each


@dataclass(frozen=True, eq=False)
class Setup:
    """The part of a job that every process of a team needs."""

    options: Tuning
    criterion: Criterion
    model: Reference  # on the training examples
    teacher: Reference  # likewise; by default the model
    distill: float
    limit: int  # the largest integer allowed
    seed: int

    @classmethod
    def of(cls, job: Job) -> "Setup":
        assert job.data
        assert job.evaluator
        options, criterion, train = job.settings.tune, job.evaluator.criterion, job.data.train
        if not options.augment:
            train = replace(train, augment=None)  # type: ignore[type-var]
        distill = not criterion.scoring.knows_loss if options.distill is None else options.distill
        require(
            distill == 1 or train.labelled,
            "Without labels, tuning can only follow the model. Leave tune.distill out.",
        )
        model = Reference(job.evaluator.val.model, train)
        teacher = model if job.teacher is None else Reference(job.teacher, train)
        return cls(options, criterion, model, teacher, distill, job.limit, job.seed)


class Trainable(NamedTuple):
    """For one round."""

    groups: list[dict[str, Any]]  # Adam's
    tensors: Callable[[], dict[Key, tuple[Tensor, Tensor]]]  # each weight and its bias, for a step
    weights: Callable[[], dict[Key, Weights]]  # after the round
    penalty: Callable[[], Tensor] | None = None


class FineTuning(Objective):
    """`start` has its values in units of their steps. `outline` tells its checkpoint from another
    net's, and `price` from another run's."""

    def __init__(
        self, setup: Setup, start: Network, outline: list[float], price: float = 0, rounds: int = 1
    ) -> None:
        self.setup, self.start, self.outline, self.first_price = setup, start, outline, price
        self.options, self.train = options, train = setup.options, setup.model.examples
        plan = Plan(train, options.epochs, options.batch_size, (setup.seed, 1))
        parts = min(max(1, plan.steps_an_epoch // _FEWEST_UPDATES), -(-rounds // options.epochs))
        self.plan = replace(
            plan, cuda_graphs=options.cuda_graphs, precision=options.precision, parts=parts
        )
        self.network, self.loss = start.renumbered(), inf  # the mean of the last round
        self.run: dict[str, Any] = {"round": 0, "price": price, "sizes": []}
        self.runs: dict[float, dict[str, Any]] = {}  # a search finds each again by its first price

    def trained(self, checkpoint: Path | None) -> Network:
        for _ in trainer.train(self, checkpoint):
            pass
        return self.start.with_weights(self.network.weights)

    @abstractmethod
    def trainable(self, small: Network, runner: Runner) -> AbstractContextManager[Trainable]: ...

    @property
    def done(self) -> int:
        return self.run["round"]

    def state(self) -> dict[str, Any]:
        weights = self.network.weights.items()
        packed = {
            k: (*map(torch.tensor, (w.values, w.step, w.bias)), w.bias_step) for k, w in weights
        }
        self.runs[self.first_price] = {**self.run, "weights": packed}
        return {"runs": self.runs, "start": self.outline}

    def restore(self, state: dict[str, Any]) -> None:
        """Takes nothing if it began from another net: its run may have been trained again."""
        if _agree(state["start"], self.outline):
            self.runs.update(state["runs"])
        self.run = dict(self.runs.get(self.first_price, self.run))
        self.network = self.network.with_weights(
            {
                key: Weights(values.numpy(), step.numpy(), bias.numpy(), bias_step)
                for key, (values, step, bias, bias_step) in self.run.pop("weights", {}).items()
            }
        )

    @contextmanager
    def round(self) -> Iterator[tuple[Callable[..., Tensor], Optimizer]]:
        settled = {key: _settled(weights) for key, weights in self.network.weights.items()}
        small = self.network.with_weights(settled).shrunk()
        runner, self.examples = small.runner(self.train.device), small.view(self.train)

        def loss(x: Inputs, y: Tensor | None, taught: Tensor | None, *own: Tensor) -> Tensor:
            for key, tensors in trainable.tensors().items():
                runner.place(key, *tensors)
            if self.options.dropout:
                x = map_tensors(self._dropped, x)
            total = self._nats(list(map(widened, runner(x))), y, taught, own)
            return (total + trainable.penalty() if trainable.penalty else total)[None]

        with self.trainable(small, runner) as trainable:
            yield loss, Optimizer(trainable.groups, self.train.device)
        self.network = _in_whole(self.network, small.with_weights(trainable.weights()))

    def batch(self, positions: Tensor) -> tuple[Any, ...]:
        setup = self.setup
        if self.train.augment:
            seen, y = super().batch(positions)
            x = self.network.taking(seen, self.train)
        else:
            seen, (x, y) = None, self.examples.batch(positions)
        own = setup.model(positions, seen) if len(setup.criterion.outputs) > 1 else []
        taught = None
        if setup.distill:
            known = own and setup.teacher is setup.model
            taught = (own if known else setup.teacher(positions, seen))[0]
        return (x, y, taught, *own[1:])

    def _dropped(self, x: Tensor) -> Tensor:
        p = self.options.dropout
        return x * keep_mask(x, p).div_(1 - p) if x.is_floating_point() else x

    def _nats(
        self, outputs: list[Tensor], y: Any, taught: Tensor | None, own: tuple[Tensor, ...]
    ) -> Tensor:
        """Further outputs follow the model's `own`."""
        criterion, share = self.setup.criterion, self.setup.distill
        terms = [(1 - share) * criterion.fit(outputs[0], y)] if share < 1 else []
        if taught is not None:
            heat = self.options.temperature
            terms.append(share * criterion.imitation(0, outputs[0], taught, heat))
        terms += [criterion.imitation(n, outputs[n], theirs) for n, theirs in enumerate(own, 1)]
        return sum(terms[1:], terms[0])

    def rate(self, epochs: float) -> float:
        return Cosine()(epochs / self.plan.epochs)

    def finish(self, terms: list[float], began: float) -> str:
        self.run["round"] += 1
        self.loss = terms[0]
        return f"loss {self.loss:.3f}"

    def failure(self, step: int, positions: Tensor) -> str:
        return "The loss of fine-tuning is not finite. Lower tune.lr."


def outline_of(network: Network) -> list[float]:
    """Numbers that tell nets apart, and that another device's round-off leaves close."""
    weights = (weights.real for weights in network.weights.values())
    return [float(number) for w in weights for number in (*w.shape, np.abs(w).sum(dtype=float))]


def began_from(outline: list[float], checkpoint: Path | None) -> bool:
    if checkpoint is None or not checkpoint.exists():
        return False
    return _agree(checkpoints.load(checkpoint)["start"], outline)


def _agree(stored: list[float], outline: list[float]) -> bool:
    return len(stored) == len(outline) and np.allclose(stored, outline)


def _settled(weights: Weights) -> Weights:
    sizes = np.abs(weights.values).reshape(*weights.values.shape[:2], -1).max(2)
    rows, columns = ((peaks > 0) & (peaks <= _DEAD_BELOW) for peaks in (sizes.max(1), sizes.max(0)))
    if not (rows.any() or columns.any()):
        return weights
    values = weights.values.copy()
    values[rows], values[:, columns] = 0, 0
    return replace(weights, values=values)


def _in_whole(whole: Network, small: Network) -> Network:
    """The function of `small`, in the shapes of the renumbered network that it was shrunk from."""
    keys = {str(key): key for key in whole.weights}
    weights: dict[Key, Weights] = {}
    for key, new in small.weights.items():
        name, rows, columns = small.origin(key)
        old = whole.weights[keys[name]]
        if new.values.shape != old.values.shape:
            values, bias, step = np.zeros_like(old.values), np.zeros_like(old.bias), old.step.copy()
            values[np.ix_(rows, columns)], bias[rows] = new.values, new.bias
            step[rows if len(step) > 1 else 0] = new.step if len(step) > 1 else new.step[0]
            new = Weights(values, step, bias, new.bias_step)
        weights[keys[name]] = new
    return whole.with_weights(weights)

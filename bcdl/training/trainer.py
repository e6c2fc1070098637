"""The one training loop. Training a net and tuning its rounded weights are objectives given to it.

It works in rounds: an epoch, or an equal part of one. Each is seeded by its number, and ends in a
checkpoint, so a run resumes to the same bytes without any generator's state.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bcdl.data.examples import Source
from bcdl.errors import BcdlError
from bcdl.progress import progress
from bcdl.training import checkpoint as checkpoints
from bcdl.training import team
from bcdl.training.optimizer import Optimizer
from bcdl.training.recipe import Precision
from bcdl.training.stepper import Stepper


@dataclass(frozen=True)
class Plan:
    examples: Source
    epochs: int
    batch_size: int
    seeds: tuple[int, ...]  # the epoch's number goes after the first
    cuda_graphs: bool = False
    precision: Precision = "float32"
    parts: int = 1  # rounds in an epoch

    @property
    def rounds(self) -> int:
        return self.epochs * self.parts

    @cached_property
    def steps_an_epoch(self) -> int:
        return len(self.examples.in_order(self.batch_size))

    def batches(self, number: int) -> list[Tensor]:
        """Seeds torch, and returns this rank's positions in each of this round's batches."""
        epoch, part = divmod(number, self.parts)
        seeds = [seed % 2**64 for seed in (self.seeds[0], epoch, *self.seeds[1:])]
        by_rank = np.random.SeedSequence(seeds).generate_state(team.size()).tolist()
        torch.manual_seed(by_rank[0])
        order = torch.randperm(len(self.examples)).to(self.examples.device)
        if team.rank():  # all ranks draw the same order, and then each its own noise
            torch.manual_seed(by_rank[team.rank()])
        batches = self.examples.split(order, self.batch_size)[part :: self.parts]
        return list(map(team.share_of, batches))


class Objective(ABC):
    """What is minimised, and all the state of that."""

    plan: Plan
    description: str

    @property
    @abstractmethod
    def done(self) -> int:
        """The rounds that have finished."""

    @property
    def ended(self) -> bool:
        return self.done >= self.plan.rounds

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What a checkpoint holds."""

    @abstractmethod
    def restore(self, state: dict[str, Any]) -> None: ...

    @abstractmethod
    def round(self) -> AbstractContextManager[tuple[Callable[..., Tensor], Optimizer]]:
        """The next round's optimiser, and its loss, which is the first of a vector of terms."""

    @abstractmethod
    def rate(self, epochs: float) -> float:
        """The share of the peak learning rate, this far into the run. It precedes each step."""

    def batch(self, positions: Tensor) -> tuple[Any, ...]:
        """What the loss is called with."""
        return self.plan.examples.training_batch(positions)

    def after_step(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def finish(self, terms: list[float], began: float) -> str:
        """Ends the round, given the mean of each term. Returns a word for the progress bar."""

    @abstractmethod
    def failure(self, step: int, positions: Tensor) -> str:
        """The message for a loss that is not finite at this step of the round."""


def train(objective: Objective, checkpoint: Path | None = None) -> Iterator[None]:
    """Goes on from `checkpoint` if it exists. Yields once restored, and then after each round."""
    plan = objective.plan

    def save() -> None:
        if checkpoint:
            checkpoints.save(checkpoint, objective.state())

    if checkpoint and checkpoint.exists():
        with checkpoints.opened(checkpoint) as state:
            objective.restore(state)
    else:
        save()
    yield
    steps = plan.steps_an_epoch
    done = objective.done * steps // plan.parts
    team.send(objective, plan.examples.device)
    with progress(None, objective.description, plan.epochs * steps, initial=done) as bar:
        while not objective.ended:
            began = time.perf_counter()
            if team.size() > 1:
                team.send(objective.state(), plan.examples.device)
            word = objective.finish(_round(objective, bar.update), began)
            bar.set_postfix_str(word, refresh=False)
            save()
            yield


def assist() -> None:
    """Takes this rank's share of every round that rank 0 runs, until that sends nothing."""
    torch.set_flush_denormal(True)
    while (message := team.receive()) is not None:
        if isinstance(message, Objective):
            objective = message
            continue
        objective.restore(message)
        with suppress(_NotFinite):  # rank 0 has seen it too, and tells
            _round(objective, lambda: None)


class _NotFinite(BcdlError):
    pass


def _round(objective: Objective, tick: Callable[[], Any]) -> list[float]:
    """Returns the mean of each term of the loss."""
    plan, number = objective.plan, objective.done
    batches = plan.batches(number)
    with objective.round() as (loss, optimizer):
        with team.in_step():
            step = Stepper(loss, optimizer, plan.cuda_graphs, plan.precision)
            for index, positions in enumerate(batches):
                epochs = (number + (index + 0.5) / len(batches)) / plan.parts
                step(objective.rate(epochs), *objective.batch(positions))
                objective.after_step()
                tick()
                if step.failed.is_cpu and step.failed:  # elsewhere, asking means waiting
                    break
        if step.failed:
            first = step.calls - int(step.lost)
            raise _NotFinite(objective.failure(first + 1, batches[first]))
    return (step.totals / len(batches)).tolist()

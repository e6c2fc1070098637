"""The one training loop. Training a net and tuning its rounded weights are objectives given to it.

It works in rounds: an epoch, or an equal part of one. Each is seeded by its number, and ends in a
checkpoint, so a run resumes to the same bytes without any generator's state.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bcdl.data.examples import Source
from bcdl.errors import BcdlError
from bcdl.progress import progress
from bcdl.training import checkpoint as checkpoints
from bcdl.training.adam import Adam
from bcdl.training.stepper import Stepper


@dataclass(frozen=True)
class Plan:
    examples: Source
    epochs: int
    batch_size: int
    seeds: tuple[int, ...]  # the epoch's number goes after the first
    cuda_graphs: bool = False
    parts: int = 1  # rounds in an epoch

    @property
    def rounds(self) -> int:
        return self.epochs * self.parts

    @property
    def steps_an_epoch(self) -> int:
        return len(self.examples.in_order(self.batch_size))

    def batches(self, number: int) -> list[Tensor]:
        """Seeds torch, and returns the positions of each of this round's batches."""
        epoch, part = divmod(number, self.parts)
        seeds = [seed % 2**64 for seed in (self.seeds[0], epoch, *self.seeds[1:])]
        torch.manual_seed(int(np.random.SeedSequence(seeds).generate_state(1)[0]))
        order = torch.randperm(len(self.examples)).to(self.examples.device)
        return self.examples.split(order, self.batch_size)[part :: self.parts]


class Objective(ABC):
    """What is minimised, and all the state of that."""

    plan: Plan
    description: str

    @property
    @abstractmethod
    def done(self) -> int:
        """The rounds that have finished."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What a checkpoint holds."""

    @abstractmethod
    def restore(self, checkpoint: Path) -> None: ...

    @abstractmethod
    def round(self) -> AbstractContextManager[tuple[Callable[..., Tensor], Adam]]:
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
        objective.restore(checkpoint)
    else:
        save()
    yield
    steps = plan.steps_an_epoch
    done = objective.done * steps // plan.parts
    with progress(None, objective.description, plan.epochs * steps, initial=done) as bar:
        for number in range(objective.done, plan.rounds):
            began, batches = time.perf_counter(), plan.batches(number)
            with objective.round() as (loss, optimizer):
                step = Stepper(loss, optimizer, plan.cuda_graphs)
                for index, positions in enumerate(batches):
                    epochs = (number + (index + 0.5) / len(batches)) / plan.parts
                    step(objective.rate(epochs), *objective.batch(positions))
                    objective.after_step()
                    bar.update()
                    if step.failed.is_cpu and step.failed:  # elsewhere, asking means waiting
                        break
                if step.failed:
                    first = step.calls - int(step.lost)
                    raise BcdlError(objective.failure(first + 1, batches[first]))
            word = objective.finish((step.totals / len(batches)).tolist(), began)
            bar.set_postfix_str(word, refresh=False)
            save()
            yield

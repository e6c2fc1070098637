"""Scoring a model or a file on examples."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bcdl.capture.calls import as_array, first_output
from bcdl.data.examples import Source
from bcdl.graph import interpreter
from bcdl.graph.interpreter import each_output
from bcdl.graph.weights import Array
from bcdl.methods.convert import noisy_layers
from bcdl.model import CompressedModel
from bcdl.tasks.losses import Losses
from bcdl.tasks.novelty import entropies
from bcdl.tasks.scores import Scores, score
from bcdl.tasks.task import Task


@dataclass(frozen=True)
class Predictor:
    task: Task  # what its outputs mean
    predict: Callable[[Any], Array]
    takes_stored: bool = False

    @classmethod
    def of_model(cls, model: nn.Module, task: Task, samples: int = 0) -> "Predictor":
        """With posterior means, or else averaging `samples` noisy passes: their probabilities, or
        in regression their outputs."""

        @torch.no_grad()
        def predict(x: Any) -> Array:
            with evaluating(model, noisy=samples > 0):
                if not samples:
                    return as_array(first_output(model, x))
                passes = (Losses(task).chances(first_output(model, x)) for _ in range(samples))
                return as_array(reduce(torch.add, passes) / samples)

        averaged = replace(task, probabilities=task.kind != "regression")
        return cls(averaged if samples else task, predict)

    @classmethod
    def of_file(cls, compressed: CompressedModel, task: Task) -> "Predictor":
        """Through the numpy interpreter, as a user of the file runs it."""

        def predict(x: Tensor) -> Array:
            outputs = interpreter.predict(compressed.program, as_array(x))
            return each_output(outputs)[0]

        return cls(task, predict, takes_stored=True)

    def scores(self, examples: Source) -> Scores:
        return score(self.task, ((outputs, y.cpu().numpy()) for outputs, y in self._on(examples)))

    def entropies(self, examples: Source) -> Array:
        return np.concatenate([entropies(self.task, outputs) for outputs, _ in self._on(examples)])

    def _on(self, examples: Source) -> Iterator[tuple[Array, Tensor]]:
        examples = examples.as_stored() if self.takes_stored else examples
        return ((self.predict(x), y) for x, y in examples.batches())


def evaluate(model: nn.Module, examples: Source, task: Task, samples: int = 0) -> Scores:
    return Predictor.of_model(model, task, samples).scores(examples)


def evaluate_file(compressed: CompressedModel, examples: Source, task: Task) -> Scores:
    return Predictor.of_file(compressed, task).scores(examples)


@contextmanager
def evaluating(model: nn.Module, noisy: bool = False) -> Iterator[None]:
    """Evaluation mode. `noisy` lets the method's layers sample, and BatchNorm stays as it is."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    for layer in noisy_layers(model).values():
        layer.train(noisy)
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training

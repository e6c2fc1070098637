"""Scoring a model or a file on examples."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from bcdl.capture.calls import as_array, judged
from bcdl.data.examples import Source
from bcdl.graph import interpreter
from bcdl.methods.convert import noisy_layers
from bcdl.model import CompressedModel
from bcdl.tasks.losses import Losses
from bcdl.tasks.scores import Scores, score
from bcdl.tasks.task import Task


@torch.no_grad()
def evaluate(model: nn.Module, examples: Source, task: Task, samples: int = 0) -> Scores:
    """With posterior means, or else averaging `samples` noisy passes: their probabilities, or in
    regression their outputs."""

    def averaged(x: Any) -> Tensor:
        passes = (judged(model, x) for _ in range(samples))
        return sum(map(Losses(task).chances, passes), torch.zeros((), device=x.device)) / samples

    with evaluating(model, noisy=samples > 0):
        if not samples:
            return scored(lambda x: judged(model, x), examples, task)
        return scored(averaged, examples, replace(task, probabilities=task.kind != "regression"))


def evaluate_file(compressed: CompressedModel, examples: Source, task: Task) -> Scores:
    """Through the numpy interpreter, as a user of the file runs it."""

    def predicted(x: Tensor) -> Tensor:
        outputs = interpreter.predict(compressed.program, as_array(x))
        return torch.from_numpy(outputs[0] if isinstance(outputs, tuple) else outputs)

    return scored(predicted, examples.as_stored(), task)


def scored(predict: Callable[[Any], Tensor], examples: Source, task: Task) -> Scores:
    return score(task, ((as_array(predict(x)), y.cpu().numpy()) for x, y in examples.batches()))


@contextmanager
def evaluating(model: nn.Module, noisy: bool = False) -> Iterator[None]:
    """Evaluation mode. `noisy` lets the method's layers sample, and BatchNorm stays as it is."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    for layer in noisy_layers(model).values():
        layer.training = noisy
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training

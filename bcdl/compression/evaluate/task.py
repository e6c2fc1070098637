"""Working out a model's task from its outputs and its targets."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from bcdl.capture.calls import Inputs, call, map_tensors, outputs_for, token_masks
from bcdl.compression.evaluate.criterion import ASK, Scoring
from bcdl.compression.network.base import Network
from bcdl.data.examples import Source
from bcdl.errors import BcdlError, require
from bcdl.tasks.task import Task

_SAMPLE = 1024  # examples that the task is read from
_MOST_NUMBERS = 1 << 24  # in their outputs, as a vocabulary's logits are many
_TELLING = 32  # rows of outputs, from which their range is no accident


@torch.no_grad()
def task_of(
    model: nn.Module, network: Network, example: Inputs, data: Source | None, scoring: Scoring
) -> tuple[Task, bool]:
    """The task, and whether it is known. Without targets the outputs could be anything, and are
    then kept as a regression's are."""
    x, y = (example, None) if data is None else data.batch(_first_batch(data, model, example))
    outputs = outputs_for(model, x)[0]
    require(outputs.dim(), "The model's first output must be a batch, but is one number.")
    by_token = outputs.dim() == 3 and any(outputs.shape[:2] == m.shape for m in token_masks(x))
    last_axis = by_token or _ends_in_channels(model, network, outputs, y)
    task = Task("classification", scoring.names, last_axis=last_axis)
    rows, kind = task.rows(outputs), scoring.kind
    sums_to_one = rows.shape[1] > 1 and _are_distributions(rows)
    chances = network.ends_in_sigmoid or (len(rows) >= _TELLING and _look_like_chances(rows))
    if kind is None and y is None:
        output = call(model, map_tensors(torch.clone, x))
        named = isinstance(output, Mapping) and "logits" in output
        logs = len(rows) >= _TELLING and _are_distributions(rows.exp())
        if not (sums_to_one or logs or named) or rows.shape[1] < 2:
            return replace(task, kind="regression"), False
        kind = "classification"
    elif kind is None:
        assert y is not None
        kind = _kind(task, outputs, y, chances, sums_to_one, scoring.loss is not None)
    if kind in ("binary", "classification"):  # one unit, or one for each of the two classes
        require(
            kind != "binary" or rows.shape[1] <= 2,
            f"task=binary needs one output, but the model has {rows.shape[1]}. {ASK}",
        )
        kind = "binary" if rows.shape[1] == 1 else "classification"
    task = replace(task, kind=kind)
    chances = sums_to_one if kind == "classification" else chances and not task.has_quantities
    return replace(task, probabilities=chances), True


def _first_batch(data: Source, model: nn.Module, example: Inputs) -> Tensor:
    """Spread over the data, which may be sorted by class."""
    outputs = outputs_for(model, example)[0]
    numbers = max(1, prod(outputs.shape[1:]))
    size = min(_SAMPLE, 4 * data.batch_size, 1 + _MOST_NUMBERS // numbers)
    order = torch.arange(0, len(data), -(-len(data) // size), device=data.device)
    return max(data.split(order, size), key=len)


def _ends_in_channels(
    model: nn.Module, network: Network, outputs: Tensor, targets: Tensor | None
) -> bool:
    """Whether outputs at many positions are (tokens, channels), and not (channels, ...)."""
    if outputs.dim() < 3:
        return False
    first, last = outputs.shape[2:], outputs.shape[1:-1]
    if targets is not None and first != last and targets.shape[1:] in (first, last):
        return targets.shape[1:] == last
    shapes = [weights.shape for weights in network.weights.values()]
    filters = {shape[0] for shape in shapes if prod(shape[2:]) > 1}
    widths = {shape[0] for shape in shapes}
    for layer in model.modules():  # a recurrent layer's rows are those of several gates
        if isinstance(layer, nn.RNNBase):
            widths.add((layer.proj_size or layer.hidden_size) * (1 + layer.bidirectional))
        elif isinstance(layer, nn.RNNCellBase):
            widths.add(layer.hidden_size)
    return outputs.shape[-1] in widths and outputs.shape[1] not in filters


def _are_distributions(rows: Tensor) -> bool:
    return bool((rows >= 0).all() and ((rows.sum(1) - 1).abs() < 1e-4).all())


def _look_like_chances(rows: Tensor) -> bool:
    return bool(0 <= rows.min() < 0.25 and rows.max() <= 1)


def _kind(
    task: Task, outputs: Tensor, targets: Tensor, chances: bool, softmax: bool, own_loss: bool
) -> Any:
    rows = task.rows(outputs)
    if targets.numel() != outputs.numel():
        numbers = targets.numel() == len(rows) and bool((targets % 1 == 0).all())
        if numbers and not (own_loss and targets.is_floating_point()):
            return "classification"
        return "regression"  # which `check_targets` refuses, unless the loss knows better
    wanted = task.rows(targets.reshape(outputs.shape)).float()
    explains = (rows - wanted).square().mean() < wanted.var(0, correction=0).mean()
    if ((wanted == 0) | (wanted == 1)).all():
        # A net that learned 0 and 1 by squared error says yes from 0.5, and not from 0.
        right = [((rows > edge) == wanted).float().mean() for edge in (0, 0.5)]
        one_hot = rows.shape[1] > 1 and bool((wanted.sum(1) == 1).all())
        if one_hot and (softmax or not chances):
            return "classification"
        if explains and not chances and right[1] > right[0] + 0.05:
            return "regression"
        return "binary" if rows.shape[1] == 1 else "multilabel"
    soft = wanted.min() >= 0 and wanted.max() <= 1 and (rows.min() < -1 or rows.max() > 2)
    two_values = bool((wanted % 1 == 0).all()) and len(wanted.unique()) <= 2
    if (soft or two_values) and not explains and not own_loss:
        raise BcdlError(
            f"The targets run from {wanted.min():g} to {wanted.max():g} and the outputs from "
            f"{rows.min():.3g} to {rows.max():.3g}, so they may be classes or quantities. {ASK} "
            "Classes are numbered from 0."
        )
    return "regression"

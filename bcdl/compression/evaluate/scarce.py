"""Training examples that stand in where validation data has too few of a class, or of all."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bcdl.capture.calls import unpadded
from bcdl.compression.evaluate.criterion import Criterion
from bcdl.compression.evaluate.reference import Reference
from bcdl.data.examples import Source
from bcdl.tasks.losses import Losses
from bcdl.tasks.outputs import FEWEST_ANSWERS

_ENOUGH = 200  # answers in all, and of each labelled class
_ENOUGH_UNLABELLED = 30  # of each class; calibration is for large models, whose every pass counts
_MOST, _MOST_ASKED = 2000, 8192  # examples that are added, and whose class the model is asked for

Classes = NDArray[np.int64]


def extra_examples(train: Source, val: Reference, criterion: Criterion) -> Source | None:
    first, positions = criterion.outputs[0], val.examples.in_order()[0]
    task, output, answers = first.classes, val(positions)[0], 1.0
    if first.task.last_axis:  # tokens count, but not the pixels of an image, which are much alike
        (tokens,) = unpadded([output], val.examples.batch(positions)[0], by_token=True)
        answers = len(first.rows(tokens)) / len(positions)
    order = np.random.RandomState(0).permutation(len(train))
    wanted = order[(len(val.examples) + np.arange(len(train))) * answers < _ENOUGH]
    if task and len(task.rows(output)) == len(output):
        known, held_out, losses = train.labels, val.examples.labels, Losses(task)
        if criterion.labelled and known is not None and held_out is not None:
            classes, held = _classes(losses, known, held_out)
            wanted = _by_class(order, classes, held, _ENOUGH)
        elif not _has_every_class(losses, val, task.width(tuple(output.shape[1:]))):
            asked = Reference(val.model, train.subset(torch.from_numpy(order[:_MOST_ASKED])))
            classes, held = _classes(losses, _said(losses, asked), _said(losses, val))
            sizes = np.bincount(np.concatenate([classes, held]))
            places = np.flatnonzero(sizes[classes] >= FEWEST_ANSWERS)
            wanted = np.union1d(wanted, order[_by_class(places, classes, held, _ENOUGH_UNLABELLED)])
    return train.subset(torch.from_numpy(np.sort(wanted))) if len(wanted) else None


def _has_every_class(losses: Losses, val: Reference, count: int) -> bool:
    """If so, the model need not be run on the training examples."""
    if losses.task.kind != "classification":
        return False
    (held,) = _classes(losses, _said(losses, val))
    return bool(np.bincount(held, minlength=count).min() >= _ENOUGH_UNLABELLED)


def _by_class(order: NDArray[np.intp], classes: Classes, held: Classes, enough: int) -> Classes:
    """The first of `order` that bring each class to `enough`, with those `held` out."""
    seen = np.bincount(held, minlength=classes.max() + 1)
    order = order[np.argsort(classes[order], kind="stable")]
    grouped = classes[order]
    rank = seen[grouped] + np.arange(len(order)) - np.searchsorted(grouped, grouped)
    return order[np.argsort(rank, kind="stable")][: min((rank < enough).sum(), _MOST)]


def _said(losses: Losses, model: Reference) -> Tensor:
    return torch.cat([losses.answers(model(each)[0]) for each in model.examples.in_order()])


def _classes(losses: Losses, *splits: Tensor) -> list[Classes]:
    """One for each example of each split. Of several labels, it is the rarest yes or no."""
    rows = torch.cat([each.reshape(len(each), -1).float().cpu() for each in splits]).numpy()
    if rows.shape[1] == 1:
        classes = (rows[:, 0] + 0.5).clip(0).astype(np.int64)
    elif losses.task.has_classes:
        classes = rows.argmax(1)
    else:
        yes = rows >= 0.5
        rarest = np.where(yes, yes.sum(0), (~yes).sum(0)).argmin(1)
        classes = 2 * rarest + yes[np.arange(len(yes)), rarest]
    return np.split(classes, np.cumsum([*map(len, splits)])[:-1])

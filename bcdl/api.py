"""Compression for a model trained in the user's own loop, or by someone else."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import nn

from bcdl.capture.calls import Inputs, judged, map_tensors, tensors_in
from bcdl.compression import pipeline
from bcdl.compression.goal import Goal, Loss, Metric
from bcdl.compression.pipeline import Data, in_float32
from bcdl.compression.settings import Settings, Tuning
from bcdl.data.augment import BY_NAME, Augmentation
from bcdl.data.examples import Augment, Source
from bcdl.data.given import as_inputs, spooled
from bcdl.errors import BcdlError, require, suggest
from bcdl.graph.program import Signature
from bcdl.methods.convert import freeze
from bcdl.model import CompressedModel
from bcdl.tasks import Kind

_HELD_OUT, _HELD_OUT_OF_CALIBRATION = 1 / 5, 1 / 8
_MOST_HELD_OUT = 20_000  # examples; every choice runs through them all


def compress(
    model: nn.Module,
    example_input: Any,
    *,
    data: Any = None,
    val_data: Any = None,
    calibration: Any = None,
    weights_only: bool = False,
    task: Kind | None = None,
    metric: Metric | None = None,
    loss: Loss | None = None,
    class_weights: str | Sequence[float] | Mapping[int, float] | None = None,
    teacher: nn.Module | None = None,
    max_bytes: int | None = None,
    max_error_increase: float | None = None,
    max_flash: int | None = None,
    max_ram: int | None = None,
    max_macs: int | None = None,
    threshold: float | None = None,
    step: float | None = None,
    bits: int | None = None,
    tune: Tuning | None = None,
    augment: str | Augment | None = None,
    seed: int = 0,
) -> CompressedModel:
    """Prunes, shrinks, quantises and codes a model, converted or not. The model is left as it is.

    The result's `check` compares it with the model, and a warning says if it is much worse.

    Args:
        example_input: A batch as the model takes it: a tensor, a tuple, or a dict of keywords.
        data: Examples to fine-tune on: a pair (inputs, targets), a Dataset or batches.
        val_data: Examples on which everything is chosen, best ones that the model has not been
            trained on; by default a fifth of `data`, or an eighth of `calibration`.
        calibration: Inputs without labels, in place of `data`: one tensor, or batches shaped like
            the example. Nothing is trained, unless `tune` is given.
        weights_only: Store the state dict and no graph, for `load_into`. Takes any model.
        task: classification, binary, multilabel or regression; inferred where that is unambiguous.
        metric: What choices and `max_error_increase` go by: "error", "balanced_error", or
            (outputs, targets) -> a number, lower being better.
        loss: (outputs, targets) -> the mean loss that the model was trained with. With it, or with
            `class_weights`, tuning fits the targets. Without, it follows the model's own outputs.
        class_weights: "balanced", or one for each class, in the task's usual loss.
        teacher: The model that `tune.distill` imitates; by default `model` itself.
        max_bytes: Find the most accurate file of at most this length.
        max_error_increase: Find the smallest file within this many percentage points.
        max_flash: As `max_bytes`, for integer C once linked for a Cortex-M0 at -Os, code included.
        max_ram: The most bytes of RAM that it may take there, stack included.
        max_macs: The most multiply-adds with a nonzero weight, for one example.
        threshold: Prune where the method's score reaches this.
        step: The rounding step, in posterior standard deviations.
        bits: A fixed width for every weight, in place of `step`.
        tune: Options of fine-tuning. `Tuning(epochs=0)` turns it off.
        augment: "affine", "crop_flip", "audio", or a function of a batch's inputs. Fine-tuning
            applies it to every batch, for the teacher too. The targets stay as they are.
    """
    require(isinstance(model, nn.Module), f"Pass a torch module, not a {type(model).__name__}.")
    budgets, for_c = (max_bytes, max_error_increase), (max_flash, max_ram, max_macs)
    settings = Settings(threshold, step, bits, *budgets, weights_only, tune or Tuning(), *for_c)
    distils = settings.tune.distill
    require(teacher is None or distils, "A teacher needs tune=Tuning(distill=...) above 0.")
    require(data is None or calibration is None, "Give data or calibration, not both.")
    require(loss is None or callable(loss), "loss must be a function of outputs and targets.")
    require(loss is None or class_weights is None, "Give loss or class_weights, not both.")
    for key, value, known in (("task", task, Kind), ("metric", metric, get_args(Metric)[0])):
        if not (value is None or value in get_args(known) or (key == "metric" and callable(value))):
            raise BcdlError(f"There is no {key} {value!r}. {suggest(str(value), get_args(known))}")
    fits_labels = loss is not None or class_weights is not None or distils not in (None, 1)
    require(
        not fits_labels or calibration is None or (val_data is not None and tune is None),
        "calibration has no labels, which loss, class_weights and a tune.distill below 1 need. "
        "Leave those out, or give data.",
    )
    goal = Goal(task, (), metric, loss, class_weights, knows_loss=fits_labels)

    # Fine-tuning seeds torch, which must not disturb a training run that goes on afterwards.
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
        device = next(model.parameters(), torch.empty(0)).device
        example = _example(example_input, device, weights_only)
        frozen = freeze(model, prune=False)
        example = example if weights_only else _in_forwards_order(example, frozen)
        outputs = _output_size(in_float32(frozen, device), example)
        given = {"data": data, "val_data": val_data, "calibration": calibration}
        sources = {
            name: spooled(
                name, each, example, outputs, labelled=name != "calibration", any_shape=weights_only
            )
            for name, each in given.items()
            if each is not None
        }
        train, val = sources.get("data") or sources.get("calibration"), sources.get("val_data")
        if train and calibration is not None:
            require(
                len(train) == 1 or _varies(train),
                "The inputs in calibration are all the same, so a file could ignore its input and "
                "pass the check. Give real ones, or leave calibration out.",
            )
        if train and val is None:
            require(len(train) > 1, "One example is too few to hold some out. Give more.")
            share = _HELD_OUT if calibration is None else _HELD_OUT_OF_CALIBRATION
            train, val = train.hold_out(min(share, _MOST_HELD_OUT / len(train)))
        tunes = data is not None or (calibration is not None and tune is not None)
        if augment not in (None, "none"):
            require(tunes, "augment acts in fine-tuning. Give data, or calibration with tune.")
            train = train and replace(train, augment=_augmentation(augment, example, train))
        outcome = pipeline.run(
            model,
            example,
            settings,
            Data(train or val, val, tunes) if val else None,
            goal,
            frozen=frozen,
            teacher=None if teacher is None else in_float32(freeze(teacher, prune=False), device),
            seed=seed,
        )
    for note in outcome.notes:
        warnings.warn(note, stacklevel=2)
    return outcome.best


def _varies(examples: Source) -> bool:
    first = list(tensors_in(examples.batch(slice(0, 1))[0]))
    return any(
        x.shape[1:] != one.shape[1:] or (x != one).any()
        for inputs, _ in examples.batches()
        for x, one in zip(tensors_in(inputs), first, strict=True)
    )


def _augmentation(given: Any, example: Inputs, train: Source) -> Augment:
    if isinstance(given, str):
        require(given in BY_NAME, f"There is no augment {given!r}. {suggest(given, BY_NAME)}")
        given = BY_NAME[given]()
    require(callable(given), f"augment must be a name or a function, not {given!r}.")
    if isinstance(given, Augmentation):
        targets = train.batch(slice(0, 1))[1]
        require(
            isinstance(example, torch.Tensor) and (targets is None or targets.dim() <= 2),
            f"augment={given.name} moves one input, and cannot move further inputs or a map of "
            "targets along with it. Leave it out, or pass a function.",
        )
        given.check(Signature(tuple(next(tensors_in(example)).shape[1:])))
    return given


def _example(given: Any, device: torch.device, weights_only: bool) -> Inputs:
    try:
        example = map_tensors(lambda x: x.to(device, copy=True), as_inputs(given))
    except (TypeError, ValueError) as error:
        raise BcdlError(
            f"example_input must be a tensor, or a tuple or dict of them: {error}"
        ) from error
    tensors = list(tensors_in(example))
    require(
        tensors and tensors[0].dim() > (not weights_only) and len(tensors[0]),
        "The example must be a batch: pass x[None].",
    )
    return example


def _in_forwards_order(example: Inputs, model: nn.Module) -> Inputs:
    """A file and its exports take their inputs by position too, as the model does."""
    if not isinstance(example, dict):
        return example
    declared = inspect.signature(model.forward).parameters
    return {key: example[key] for key in declared if key in example} | example


@torch.no_grad()
def _output_size(model: nn.Module, example: Inputs) -> int:
    """The numbers that the model gives for one example."""
    tensors = list(tensors_in(example))
    try:
        return max(1, judged(model, map_tensors(torch.clone, example)).numel() // len(tensors[0]))
    except BcdlError:
        raise
    except Exception as error:
        shapes = " and ".join(str(tuple(x.shape[1:])) for x in tensors)
        raise BcdlError(f"The model cannot run on examples of shape {shapes}: {error}") from error

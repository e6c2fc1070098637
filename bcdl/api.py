"""Compression for a model trained in the user's own loop, or by someone else."""

import inspect
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import torch
from torch import nn

from bcdl.capture.calls import Inputs, map_tensors, tensors_in
from bcdl.capture.lower import lower
from bcdl.capture.output import Choice, keep_output
from bcdl.compression import pipeline
from bcdl.compression.data import Data
from bcdl.compression.evaluate.criterion import Loss, Metric, Scoring
from bcdl.compression.job import Job, isolated
from bcdl.compression.settings import Runtime, Settings, Tuning
from bcdl.data.augment import BY_NAME, Augmentation
from bcdl.data.examples import Augment, Source
from bcdl.data.given import as_inputs, spooled
from bcdl.data.hugging_face import with_labels_applied
from bcdl.errors import BcdlError, require, suggest
from bcdl.graph.build import Optimize
from bcdl.graph.program import Signature
from bcdl.methods.convert import freeze, unwrap
from bcdl.model import CompressedModel
from bcdl.nets.hub import require_transformers
from bcdl.tasks import Kind
from bcdl.tasks.check import CALIBRATION, GIVEN, VALIDATION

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
    runtime: Runtime | None = None,
    task: Kind | None = None,
    output: Choice | None = None,
    processor: Any = None,
    metric: Metric | None = None,
    loss: Loss | None = None,
    class_weights: str | Sequence[float] | Mapping[int, float] | None = None,
    teacher: nn.Module | None = None,
    max_bytes: int | None = None,
    max_error_increase: float | None = None,
    max_flash: int | None = None,
    max_ram: int | None = None,
    max_macs: int | None = None,
    max_compute: float | None = None,
    optimize: Optimize | None = None,
    threshold: float | None = None,
    step: float | None = None,
    bits: int | None = None,
    tune: Tuning | None = None,
    augment: str | Augment | None = None,
    allow_worse: bool = False,
    seed: int = 0,
    device: str | torch.device | None = None,
) -> CompressedModel:
    """Prunes, quantises, fine-tunes and encodes a model, converted or not, and leaves it as it is.

    The stages are printed to standard error. The result's `check` compares it with the model, and
    a file that is much worse raises `WorseError`.

    Args:
        model: Any module that can be copied.
        example_input: A batch as the model takes it: a tensor, a tuple, or a dict of keywords.
        data: Examples to fine-tune on: a pair (inputs, targets), a Dataset or batches.
        val_data: Examples on which everything is chosen, best ones that the model has not been
            trained on; by default a fifth of `data`, or an eighth of `calibration`.
        calibration: Inputs without labels, in place of `data`: one tensor, or batches shaped like
            the example. Nothing is trained, unless `tune` is given.
        weights_only: Store the state dict and no graph, for `load_into`, whatever its ops.
        runtime: "onnx" rounds to the grid of ONNX Runtime's integer kernels, stores the graph for
            `to_onnxruntime`, and checks the file there. It takes any module that torch can export.
            "gguf" rounds a model of the Llama family to llama.cpp's blocks, and needs `processor`.
        task: classification, binary, multilabel, regression or embedding; inferred where that is
            unambiguous.
        output: Which output is kept and checked: a key, an index, or a function of the model's
            outputs, such as a pooling. Its further parameters get the inputs of their names.
        processor: The tokenizer or processor of a model of transformers. The file then holds
            weights only, and carries this and the model's config, as one from `net=hub` does.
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
        max_compute: The share of the multiply-adds in dense and convolutional layers that may
            stay, on the example. Whole heads, units and channels go, so the model runs faster.
        optimize: Whether integer C is made for "size", the default, or "speed". For speed,
            weights fit 8 bits unless `bits` says otherwise.
        threshold: Prune where the method's score reaches this.
        step: The rounding step, in posterior standard deviations.
        bits: A fixed width for every weight, in place of `step`.
        tune: Options of fine-tuning. `Tuning(epochs=0)` turns it off.
        augment: "affine", "crop_flip", "audio", or a function of a batch's inputs. Fine-tuning
            applies it to every batch, for the teacher too. The targets stay as they are.
        allow_worse: Return the file even if its verdict is `worse`.
        seed: Seeds calibration and fine-tuning.
        device: The one that is worked on; by default the model's. With `weights_only`, a large
            model stays where it is, and only the layers in use go there.
    """
    require(isinstance(model, nn.Module), f"Pass a torch module, not a {type(model).__name__}.")
    attachments = _attachments(unwrap(model), processor)
    weights_only = weights_only or bool(attachments) or runtime == "gguf"
    settings = Settings(
        max_bytes=max_bytes,
        max_error_increase=max_error_increase,
        max_flash=max_flash,
        max_ram=max_ram,
        max_macs=max_macs,
        max_compute=max_compute,
        optimize=optimize,
        threshold=threshold,
        step=step,
        bits=bits,
        runtime=runtime,
        weights_only=weights_only,
        allow_worse=allow_worse,
        tune=tune or Tuning(),
    )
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
    scoring = Scoring(task, (), metric, loss, class_weights, knows_loss=fits_labels)
    tunes = data is not None or (calibration is not None and tune is not None)
    augments = augment not in (None, "none")
    require(
        tunes or not augments, "augment acts in fine-tuning. Give data, or calibration with tune."
    )

    with isolated():  # a loader that shuffles draws random numbers too
        plain = unwrap(model)
        if runtime and not weights_only and not _has_graph(model, example_input, output):
            weights_only, settings = True, replace(settings, weights_only=True)
        example = _example(example_input, plain, weights_only, _device(device, plain))
        read = partial(spooled, example=example, model=plain, any_shape=weights_only)
        train = val = None
        if data is not None:
            train = read("data", data, labelled=True)
        if calibration is not None:
            train = read("calibration", calibration, labelled=False)
        if val_data is not None:
            val = read("val_data", val_data, labelled=True)
        given = _data(train, val, tunes)
        if given and augments:
            change = _augmentation(augment, example, given.train)
            given = replace(given, train=replace(given.train, augment=change))  # type: ignore[type-var]
    job = Job.of(
        model,
        example,
        settings,
        given,
        scoring,
        teacher=teacher,
        seed=seed,
        output=output,
        attachments=attachments,
    )
    result = pipeline.run(job, partial(print, file=sys.stderr))
    for note in job.notes:
        warnings.warn(note, stacklevel=2)
    return result.accepted()


def _attachments(model: nn.Module, processor: Any) -> dict[str, bytes]:
    if processor is None:
        return {}
    require_transformers("processor")
    from bcdl.nets.hub.stored import attachments_of

    return attachments_of(model, processor)


def _has_graph(model: nn.Module, given: Any, output: Choice | None) -> bool:
    """A file's own graph fixes the inputs' lengths, which keywords and tokens want free."""
    example = _example(given, unwrap(model), True, torch.device("cpu"))
    if isinstance(example, dict) or not all(x.is_floating_point() for x in tensors_in(example)):
        return False
    try:
        return bool(lower(keep_output(freeze(model, prune=False), output), example))
    except BcdlError:  # if it is no matter of ops, the job says so
        return False


def _data(train: Source | None, val: Source | None, tunes: bool) -> Data | None:
    if val:
        return Data(train or val, val, VALIDATION, tunes)
    if not train:
        return None
    require(len(train) > 1, "One example is too few to hold some out. Give more.")
    share, origin = (
        (_HELD_OUT, GIVEN) if train.labelled else (_HELD_OUT_OF_CALIBRATION, CALIBRATION)
    )
    return Data(*train.hold_out(min(share, _MOST_HELD_OUT / len(train))), origin, tunes)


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


def _device(given: str | torch.device | None, model: nn.Module) -> torch.device:
    if given is None:
        return next(model.parameters(), torch.empty(0)).device
    try:
        return torch.empty(1, device=given).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise BcdlError(f"device={given} is not available to torch here: {error}") from error


def _example(given: Any, model: nn.Module, weights_only: bool, device: torch.device) -> Inputs:
    try:
        example = as_inputs(with_labels_applied(model, given))
        example = map_tensors(lambda x: x.to(device, copy=True), example)
    except (TypeError, ValueError) as error:
        raise BcdlError(
            f"example_input must be a tensor, or a tuple or dict of them: {error}"
        ) from error
    tensors = list(tensors_in(example))
    require(
        tensors and tensors[0].dim() > (not weights_only) and len(tensors[0]),
        "The example must be a batch: pass x[None].",
    )
    if weights_only or not isinstance(example, dict):
        return example
    # A file and its exports take their inputs by position too, as the model does.
    declared = inspect.signature(model.forward).parameters
    return {key: example[key] for key in declared if key in example} | example

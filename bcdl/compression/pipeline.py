"""From a trained model to the smallest file that the settings allow."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path

import torch
from torch import nn

from bcdl.capture.calls import Inputs, as_array, judged, map_tensors, tensors_in
from bcdl.capture.lower import lower
from bcdl.codec import file
from bcdl.compression.calibrated import calibrated, calibration_of
from bcdl.compression.choice import (
    USUAL_POINTS,
    Candidate,
    choose,
    is_faithful,
    last_check,
    warnings_of,
)
from bcdl.compression.goal import Goal, task_of
from bcdl.compression.judge import Judge
from bcdl.compression.limits import Limits
from bcdl.compression.narrowing import narrowed
from bcdl.compression.normalised import check_normalises
from bcdl.compression.own_module import OwnModule
from bcdl.compression.plain import Pruned, prune, round_plainly
from bcdl.compression.prune import Trained
from bcdl.compression.quantize import Quantizer, rounded
from bcdl.compression.settings import Settings
from bcdl.compression.subject import Graph, Subject
from bcdl.compression.tiling import check_takes_tiles
from bcdl.compression.tuned import Tuned
from bcdl.data.examples import Source
from bcdl.data.usual import measure_usual
from bcdl.errors import require
from bcdl.graph.program import Signature
from bcdl.methods.convert import freeze
from bcdl.methods.copying import copy_of
from bcdl.model import CompressedModel
from bcdl.tasks.check import Check

_NARROWING_BITS = 8  # RAM depends on the shapes, so any fine rounding serves to find it
_USUAL_SAMPLE = 10_000  # examples that the usual range of inputs is measured on
_STRAYS = "Its outputs stray too far from the model's, overall or for one class or output. "
_HARMLESS_POINTS = 1  # of the outputs' variance, whatever they mean
_NO_TASK = (
    "The outputs were kept and checked as quantities, as nothing says what they mean. If they are "
    "a classifier's, a rare class may be lost unseen. Give task to settle it."
)


@dataclass(frozen=True)
class Data:
    train: Source  # is measured and tuned on
    val: Source  # chooses, and checks
    tunes: bool = True

    @property
    def unlabelled(self) -> bool:
        return self.train.batch(slice(0, 1))[1] is None

    @property
    def telling(self) -> Source:
        """What the task is read from. Beside calibration, only validation may have targets."""
        return (
            self.val
            if self.unlabelled and self.val.batch(slice(0, 1))[1] is not None
            else self.train
        )


@dataclass(frozen=True)
class Outcome:
    trained: Trained
    parameters: int  # of the plain net
    pruned: Pruned
    step: float | None  # of the plain file
    candidates: dict[str, Candidate]  # those of "plain", "calibrated" and "tuned" that were made
    chosen: str
    check: Check
    notes: list[str]

    @property
    def best(self) -> CompressedModel:
        return self.candidates[self.chosen].file


def run(
    model: nn.Module,
    example: Inputs,
    settings: Settings,
    data: Data | None = None,
    goal: Goal | None = None,
    *,
    signature: Signature | None = None,
    frozen: nn.Module | None = None,
    teacher: nn.Module | None = None,
    seed: int = 0,
    checkpoint: Path | None = None,
) -> Outcome:
    """`example` is in float32, on the device to work on. `signature` says how it is stored.
    `frozen` is a copy of the model with its posterior means, if the caller has made one."""
    require(
        data is not None or settings.max_error_increase is None,
        "max_error_increase is measured on validation data. Pass data or calibration too.",
    )
    goal, frozen = goal or Goal(), freeze(model, prune=False) if frozen is None else frozen
    original = in_float32(frozen, next(tensors_in(example)).device)
    dense = (
        OwnModule.of(frozen)
        if settings.weights_only
        else _graph(original, example, signature, data)
    )
    train = data.train if data else None
    task, is_known = task_of(original, dense, example, data.telling if data else None, goal)
    trained = Trained.of(model, dense.with_task(task if is_known else None))
    if settings.tune.tile not in (None, 1):
        check_takes_tiles(dense)
    if train and settings.tune.normalise:
        check_normalises(dense, len(train), settings.tune.batch_size)
    limits, judge = Limits.of(settings, dense, train), None
    if data:
        judge = Judge(original, task, goal, data.val, None if train is data.val else train)
    if teacher is not None:
        _check_teacher(teacher, original, example)

    pruned, step, candidates = prune(trained, settings, judge, train), None, {}

    def plainly() -> tuple[float | None, Candidate]:
        narrow = _within_ram(trained, pruned.quantizer, limits)
        step, plain = round_plainly(narrow, settings, judge, limits)
        return step, Candidate.of(plain, limits)

    # Without labels, the plain file mostly takes time, and loses to the calibrated one.
    if not (data and data.unlabelled and _calibrates(trained, settings, data)):
        step, candidates["plain"] = plainly()
    if data and judge:
        job = Tuned(settings, limits, judge, data.train, teacher, seed, checkpoint)
        _add_fitted(candidates, trained, pruned, data, job)
    allowed = settings.max_error_increase
    if "plain" not in candidates and all(
        each.decoded.is_constant or last_check(each.decoded, judge, allowed).verdict == "worse"
        for each in candidates.values()
    ):
        step, candidates["plain"] = plainly()

    chosen = choose(candidates, settings, judge)
    check = last_check(candidates[chosen].decoded, judge, allowed)
    notes = [
        *_notes(trained, pruned, candidates, chosen, judge, settings),
        *warnings_of(check, settings),
        *limits.warnings(candidates[chosen].decoded),
    ]
    if not is_known and (check.file_error or 0) > _HARMLESS_POINTS:
        notes.append(_NO_TASK)
    best = candidates[chosen].file
    best.content, best.check = file.with_check(best.content, check), check
    parameters = sum(parameter.numel() for parameter in frozen.parameters())
    return Outcome(trained, parameters, pruned, step, candidates, chosen, check, notes)


def in_float32(frozen: nn.Module, device: torch.device) -> nn.Module:
    """The model itself, if it is so already."""
    tensors = [t for t in (*frozen.parameters(), *frozen.buffers()) if t.is_floating_point()]
    if all(tensor.dtype == torch.float32 and tensor.device == device for tensor in tensors):
        return frozen
    return copy_of(frozen).float().to(device)


def _within_ram(trained: Trained, quantizer: Quantizer, limits: Limits) -> Quantizer:
    """For the files that are not tuned, and so lose their channels all at once."""
    if "max_ram" not in limits.most:
        return quantizer

    def rounding(subject: Subject) -> Subject:
        return rounded(quantizer.scaled(steps, subject))

    steps = quantizer.width_steps(_NARROWING_BITS)
    narrow = narrowed(quantizer.subject, limits.most["max_ram"], limits, rounding)
    return Quantizer(trained, narrow.shrunk(), quantizer.data)


@torch.no_grad()
def _check_teacher(teacher: nn.Module, model: nn.Module, example: Inputs) -> None:
    taught, wanted = (
        tuple(judged(each, map_tensors(torch.clone, example)).shape[1:])
        for each in (teacher, model)
    )
    require(taught == wanted, f"The teacher's outputs have the shape {taught}, not {wanted}.")


def _add_fitted(
    candidates: dict[str, Candidate], trained: Trained, pruned: Pruned, data: Data, job: Tuned
) -> None:
    """The calibrated and the tuned file, where they are wanted."""
    settings, judge, calibration = job.settings, job.judge, None
    calibrates, tunes = _calibrates(trained, settings, data), data.tunes and settings.tune.epochs
    if (calibrates or tunes) and settings.max_error_increase is not None:
        # These meet an error budget themselves, and start best from a net that lost nothing.
        pruned = prune(trained, replace(settings, max_error_increase=None), judge, data.train)
    if calibrates:
        narrow = _within_ram(trained, pruned.quantizer, job.limits).subject
        calibration = calibration_of(narrow, data.train, settings, job.seed)
        found = calibrated(calibration, settings, judge, job.limits)
        candidates["calibrated"] = Candidate.of(found, job.limits)
    if tunes:
        candidates["tuned"] = job.file(trained, pruned, calibration, candidates)


def _calibrates(trained: Trained, settings: Settings, data: Data) -> bool:
    """A posterior from training says how to round already, and `step` asks for that method."""
    wanted = data.unlabelled or not trained.variances
    return wanted and settings.step is None and data.train is not data.val


def _graph(
    model: nn.Module, example: Inputs, signature: Signature | None, data: Data | None
) -> Subject:
    program = lower(model, example, signature)
    if data:
        batches = data.train.as_stored().at_most(_USUAL_SAMPLE).batches()
        usual = measure_usual(as_array(next(tensors_in(x))) for x, _ in batches)
        program = replace(program, signature=replace(program.signature, usual=usual))
    return Graph(program)


def _notes(
    trained: Trained,
    pruned: Pruned,
    candidates: dict[str, Candidate],
    chosen: str,
    judge: Judge | None,
    settings: Settings,
) -> Iterator[str]:
    threshold = inf if pruned.threshold is None else pruned.threshold
    if trained.scores and all((scores < threshold).all() for scores in trained.scores.values()):
        yield (
            "Pruning removed nothing: no group was noisy enough. Train for longer, or with a "
            "higher rate for the log-variances (the keys train.epochs and train.variance_lr)."
        )
    loser, kept = candidates.get("tuned"), candidates[chosen]
    if not (judge and loser):
        return
    # Tuning often only ties with calibration, which is no news.
    if chosen == "plain" or judge.points(loser.decoded) > judge.points(kept.decoded) + USUAL_POINTS:
        steered = settings.limits or settings.max_error_increase is not None
        change = "a lower" if loser.file.nbytes < kept.file.nbytes else "a higher"
        strays = "" if steered or is_faithful(loser.decoded, judge) else _STRAYS
        yield (
            f"The {chosen} file is kept. The fine-tuned one took {loser.file.nbytes:,} bytes and "
            f"added {judge.in_words(loser.decoded)}, against {kept.file.nbytes:,} and "
            f"{judge.increase(kept.decoded):z.2f}. {strays}Try more tune.epochs"
            + ("." if steered else f", or {change} tune.rate_weight.")
        )

"""From a trained model to the smallest file that the settings allow."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path

import torch
from torch import nn

from bcdl.capture.calls import Inputs, as_array, tensors_in
from bcdl.capture.lower import lower
from bcdl.compression.choice import Candidate, acceptable, choose, last_check, warnings_of
from bcdl.compression.goal import Goal, task_of
from bcdl.compression.judge import Judge
from bcdl.compression.own_module import OwnModule
from bcdl.compression.plain import Pruned, prune, round_plainly
from bcdl.compression.prune import Trained
from bcdl.compression.quantize import Quantizer, largest
from bcdl.compression.reference import Reference
from bcdl.compression.settings import Settings
from bcdl.compression.subject import Graph, Subject
from bcdl.compression.tune import Tuner, outline_of
from bcdl.data.examples import Source
from bcdl.data.usual import measure_usual
from bcdl.errors import require
from bcdl.graph.program import Signature
from bcdl.methods.convert import freeze
from bcdl.methods.copying import copy_of
from bcdl.model import CompressedModel
from bcdl.tasks.check import Check
from bcdl.tasks.task import Task

_USUAL_SAMPLE = 10_000  # examples that the usual range of inputs is measured on
_RETRIES = 3  # runs of fine-tuning to find an acceptable file without a budget
_SEARCHES = 5  # runs of fine-tuning to fill an error budget
_DEARER, _CHEAPER = 3, 5  # factors on the price after a run that passed, and one that failed
# Fine-tuning's first step is this many posterior standard deviations, within these multiples of
# the layer's root mean square weight.
_START_DEVIATIONS, _START_RMS = 3, (0.3, 3)


@dataclass(frozen=True)
class Data:
    train: Source  # is measured and tuned on
    val: Source  # chooses, and checks
    tunes: bool = True


@dataclass(frozen=True)
class Outcome:
    trained: Trained
    parameters: int  # of the plain net
    pruned: Pruned
    step: float | None  # of the plain file
    candidates: dict[str, Candidate]  # "plain", and if they were made "calibrated" and "tuned"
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
    task = task_of(original, dense, example, train, goal)
    trained = Trained.of(model, dense.with_task(task))
    judge = None
    if data:
        stand_in = task or Task("regression", last_axis=settings.weights_only)
        judge = Judge(
            original, stand_in, goal, data.val, None if data.train is data.val else data.train
        )

    pruned = prune(trained, settings, judge, train)
    step, plain = round_plainly(pruned.quantizer, settings, judge)
    candidates = {"plain": Candidate.of(plain)}
    if data and judge and data.tunes and settings.tune.epochs:
        whole = pruned
        if settings.max_error_increase is not None:
            # Tuning meets an error budget itself, and starts best from a net that lost nothing.
            whole = prune(trained, replace(settings, max_error_increase=None), judge, data.train)
        tuner = _tuner(whole.quantizer, settings, judge, data.train, teacher, seed)
        best = min(judge.points(candidate.decoded) for candidate in candidates.values())
        candidates["tuned"] = Candidate.of(_tune(tuner, judge, settings, best, checkpoint))

    chosen = choose(candidates, settings, judge)
    check = last_check(candidates[chosen].decoded, judge, settings.max_error_increase)
    notes = [
        *_notes(trained, pruned, candidates, chosen, judge, settings),
        *warnings_of(check, settings),
    ]
    candidates[chosen].file.check = check
    parameters = sum(parameter.numel() for parameter in frozen.parameters())
    return Outcome(trained, parameters, pruned, step, candidates, chosen, check, notes)


def in_float32(frozen: nn.Module, device: torch.device) -> nn.Module:
    """The model itself, if it is so already."""
    tensors = [t for t in (*frozen.parameters(), *frozen.buffers()) if t.is_floating_point()]
    if all(tensor.dtype == torch.float32 and tensor.device == device for tensor in tensors):
        return frozen
    return copy_of(frozen).float().to(device)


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
    if judge and "tuned" in candidates and chosen != "tuned":
        tuned, kept = candidates["tuned"], candidates[chosen]
        steered = settings.max_bytes or settings.max_error_increase is not None
        change = "a lower" if tuned.file.nbytes < kept.file.nbytes else "a higher"
        yield (
            f"The {chosen} file is kept. The fine-tuned one took {tuned.file.nbytes:,} bytes and "
            f"added {judge.increase(tuned.decoded):z.2f} points of validation error, against "
            f"{kept.file.nbytes:,} and {judge.increase(kept.decoded):z.2f}. Try more tune.epochs"
            + ("." if steered else f", or {change} tune.rate_weight.")
        )


def _tuner(
    quantizer: Quantizer,
    settings: Settings,
    judge: Judge,
    train: Source,
    teacher: nn.Module | None,
    seed: int,
) -> Tuner:
    distill = settings.tune.distill
    if distill is None:
        distill = float(not judge.goal.knows_loss)
    require(
        distill == 1 or train.batch(slice(0, 1))[1] is not None,
        "Without labels, tuning can only follow the model. Leave tune.distill out, or give data.",
    )
    model = Reference(judge.val.model, train)
    return Tuner(
        start=_start(quantizer, settings),
        outline=outline_of(quantizer.subject),
        options=settings.tune,
        train=train,
        yardstick=judge.yardstick,
        model=model,
        teacher=model if teacher is None else Reference(teacher, train),
        distill=distill,
        limit=largest(settings.bits),
        seed=seed,
        learns_steps=not settings.step,
    )


def _start(quantizer: Quantizer, settings: Settings) -> Subject:
    if settings.bits is not None:
        return quantizer.scaled(quantizer.width_steps(settings.bits))
    if settings.step is not None:
        return quantizer.scaled(quantizer.deviation_steps(settings.step))
    low, high = _START_RMS
    steps = {
        key: min(max(step, low * quantizer.rms[key]), high * quantizer.rms[key])
        for key, step in quantizer.deviation_steps(_START_DEVIATIONS).items()
    }
    return quantizer.scaled(steps)


def _tune(
    tuner: Tuner, judge: Judge, settings: Settings, best: float, checkpoint: Path | None
) -> Subject:
    """`best` is the fewest points that an untuned file adds."""
    price, allowed = settings.tune.rate_weight, settings.max_error_increase
    if settings.max_bytes:
        return tuner.run(price, settings.max_bytes, checkpoint)

    def passes(subject: Subject) -> bool:
        if allowed is None:
            return acceptable(subject, judge, best)
        return judge.increase(subject) <= allowed and judge.keeps_parts(subject, allowed)

    passed: dict[float, Subject] = {}
    failed: dict[float, Subject] = {}
    for _ in range(_RETRIES if allowed is None else _SEARCHES):
        subject = tuner.run(price, None, checkpoint)
        fits = not subject.is_constant and passes(subject)
        (passed if fits else failed)[price] = subject
        if fits and allowed is None:
            break
        if passed and failed:
            price = (max(passed) * min(failed)) ** 0.5
        else:
            price = price * _DEARER if fits else price / _CHEAPER
    return passed[max(passed)] if passed else failed[min(failed)]

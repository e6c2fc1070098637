"""From a trained model to the smallest file that the settings allow."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path

from torch import Tensor, nn

from bcdl.capture.module import ProgramModule
from bcdl.codec.file import encode
from bcdl.compression.judge import Judge, Loss
from bcdl.compression.plain import Plain, compress_plainly
from bcdl.compression.prune import Trained
from bcdl.compression.quantize import Quantizer, largest
from bcdl.compression.settings import Settings
from bcdl.compression.tune import Tuner
from bcdl.data.examples import Examples
from bcdl.errors import BcdlError, require
from bcdl.graph.program import Program, Signature
from bcdl.graph.shrink import is_constant
from bcdl.model import CompressedModel
from bcdl.tasks.task import Task
from bcdl.training.metrics import outputs

_USUAL_POINTS = 0.5  # what fine-tuning may add to the validation error when no budget is given
_NOTABLE_POINTS = 5  # a file that adds more is pointed out
_RETRIES = 3  # runs of fine-tuning to stay within that
_SEARCHES = 5  # runs of fine-tuning to fill an error budget
# Fine-tuning's first step is this many posterior standard deviations, within these multiples of
# the layer's root mean square weight.
_START_DEVIATIONS, _START_RMS = 3, (0.3, 3)


@dataclass(frozen=True)
class Outcome:
    trained: Trained
    stages: Plain
    final: Program  # what `best` holds, with each layer's origin
    plain: CompressedModel
    tuned: CompressedModel | None
    best: CompressedModel
    layer_bytes: list[int]
    notes: list[str]


def run(
    model: nn.Module,
    example: Tensor,
    settings: Settings,
    *,
    signature: Signature | None = None,
    task: Task | None = None,
    train: Examples | None = None,
    val: Examples | None = None,
    teacher: Tensor | None = None,
    loss: Loss | None = None,
    seed: int = 0,
    checkpoint: Path | None = None,
) -> Outcome:
    """`val` chooses, `train` is fine-tuned on, and `teacher` holds outputs for `train`."""
    require(
        val is not None or settings.max_error_increase is None,
        "max_error_increase is measured on validation data. Pass data too.",
    )
    trained = Trained.of(model, example, signature)
    trained = replace(trained, dense=replace(trained.dense, task=task))
    judge = None if val is None else Judge(trained.dense, val, loss)
    if judge and train:
        judge.check(train)
    stages = compress_plainly(trained, settings, judge, train)
    candidates = [stages.quantised]
    if train is not None and judge and settings.tune.epochs:
        if settings.tune.distill and teacher is None:
            teacher = outputs(ProgramModule(trained.dense).to(train.device), train.as_stored())
        taught = teacher.to(train.device) if settings.tune.distill and teacher is not None else None
        # Fine-tuning meets an error budget itself, and starts best from a net that lost nothing.
        lossless = replace(settings, max_error_increase=None, max_bytes=None)
        whole = stages
        if settings.max_error_increase is not None:
            whole = compress_plainly(trained, lossless, judge, train)
        start, limit = _start(whole.quantizer, settings), largest(settings.bits)
        tuner = Tuner(start, settings.tune, train, judge, taught, limit, seed, not settings.step)
        candidates.append(_tune(tuner, settings, checkpoint))

    encoded = [encode(program) for program in candidates]
    files = [CompressedModel(content) for content, _ in encoded]
    choice = _choose(files, settings, judge)
    tuned = files[1] if len(files) > 1 else None
    notes = list(_notes(trained, stages, files, choice, judge, settings))
    layer_bytes = encoded[choice].layer_bytes
    return Outcome(
        trained, stages, candidates[choice], files[0], tuned, files[choice], layer_bytes, notes
    )


def _notes(
    trained: Trained,
    stages: Plain,
    files: list[CompressedModel],
    choice: int,
    judge: Judge | None,
    settings: Settings,
) -> Iterator[str]:
    threshold = inf if stages.threshold is None else stages.threshold
    if trained.scores and all((scores < threshold).all() for scores in trained.scores.values()):
        yield (
            "Pruning removed nothing: no group was noisy enough. Train for longer, or with a "
            "higher rate for the log-variances (the keys train.epochs and train.variance_lr)."
        )
    if judge is None:
        return
    if judge.baseline.error >= judge.blind_error:
        yield (
            "Even uncompressed, the model does no better than a constant answer. Train it more, "
            "on more data, or with less weight on the KL (train.kl_weight)."
        )
        return
    added = [judge.increase(file.program) for file in files]
    if len(files) > 1 and not choice:
        change = "a lower" if added[1] > added[0] else "a higher"
        steered = settings.max_bytes or settings.max_error_increase is not None
        yield (
            f"The plain file is kept. The fine-tuned one took {files[1].nbytes:,} bytes and added "
            f"{added[1]:z.2f} points of validation error, against {files[0].nbytes:,} and "
            f"{added[0]:z.2f}. Try more tune.epochs"
            + ("." if steered else f", or {change} tune.rate_weight.")
        )
    if added[choice] > _NOTABLE_POINTS:
        yield (
            f"The file adds {added[choice]:.1f} points of validation error to the model's "
            f"{judge.baseline.error:.1f}%. Allow it more bytes, or more tune.epochs."
        )


def _start(quantizer: Quantizer, settings: Settings) -> Program:
    if settings.bits is not None:
        return quantizer.scaled(quantizer.width_steps(settings.bits))
    if settings.step is not None:
        return quantizer.scaled(quantizer.deviation_steps(settings.step))
    low, high = _START_RMS
    steps = {
        index: min(max(step, low * quantizer.rms[index]), high * quantizer.rms[index])
        for index, step in quantizer.deviation_steps(_START_DEVIATIONS).items()
    }
    return quantizer.scaled(steps)


def _tune(tuner: Tuner, settings: Settings, checkpoint: Path | None) -> Program:
    price = settings.tune.rate_weight
    if settings.max_bytes:
        return tuner.run(price, settings.max_bytes, checkpoint)

    searching = settings.max_error_increase is not None
    allowed = _USUAL_POINTS if settings.max_error_increase is None else settings.max_error_increase
    passed: dict[float, Program] = {}
    failed: dict[float, Program] = {}
    for _ in range(_SEARCHES if searching else _RETRIES):
        program = tuner.run(price, None, checkpoint)
        fits = not is_constant(program) and tuner.judge.increase(program) <= allowed
        (passed if fits else failed)[price] = program
        if fits and not searching:
            break
        if passed and failed:
            price = (max(passed) * min(failed)) ** 0.5
        else:
            price = price * 3 if fits else price / 5
    return passed[max(passed)] if passed else failed[min(failed)]


def _choose(files: list[CompressedModel], settings: Settings, judge: Judge | None) -> int:
    """The most accurate file within a size budget, or else the smallest within the error's."""
    increases = [judge.increase(file.program) if judge else 0.0 for file in files]
    usable = [i for i, file in enumerate(files) if not is_constant(file.program)]
    if max_bytes := settings.max_bytes:
        smallest = min(files[i].nbytes for i in usable)
        usable = [i for i in usable if files[i].nbytes <= max_bytes]
        require(
            usable,
            f"No working model fits in max_bytes={max_bytes}. The nearest was {smallest} bytes.",
        )
    nearest = min(usable, key=increases.__getitem__)
    allowed = settings.max_error_increase
    if allowed is not None and increases[nearest] > allowed:
        raise BcdlError(
            f"No model stays within max_error_increase={allowed}. The nearest added "
            f"{increases[nearest]:.2f} points, at {files[nearest].nbytes} bytes."
        )
    if max_bytes:
        return nearest
    allowed = max(_USUAL_POINTS, increases[nearest]) if allowed is None else allowed
    return min((i for i in usable if increases[i] <= allowed), key=lambda i: files[i].nbytes)

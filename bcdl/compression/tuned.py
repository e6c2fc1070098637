"""The tuned file: where tuning starts, and the search for its price."""

from pathlib import Path

from torch import nn

from bcdl.compression.choice import acceptable
from bcdl.compression.judge import Judge
from bcdl.compression.quantize import Quantizer, largest
from bcdl.compression.reference import Reference
from bcdl.compression.settings import Settings
from bcdl.compression.subject import Subject
from bcdl.compression.tune import Tuner, outline_of
from bcdl.data.examples import Source
from bcdl.errors import require

_RETRIES = 3  # runs of fine-tuning to find an acceptable file without a budget
_SEARCHES = 5  # runs of fine-tuning to fill an error budget
_DEARER, _CHEAPER = 3, 5  # factors on the price after a run that passed, and one that failed
# Fine-tuning's first step is this many posterior standard deviations, within these multiples of
# the layer's root mean square weight.
_START_DEVIATIONS, _START_RMS = 3, (0.3, 3)


def tuner_of(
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


def tuned(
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

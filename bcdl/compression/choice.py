"""Which of the files is kept, and what has to be said about it."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from bcdl.compression.judge import Judge, losses_by_part
from bcdl.compression.limits import Limits, load, spelled
from bcdl.compression.settings import Settings
from bcdl.compression.subject import Subject
from bcdl.errors import BcdlError, require
from bcdl.model import CompressedModel
from bcdl.tasks.check import Check, Worst
from bcdl.tasks.outputs import FEWEST_ANSWERS

USUAL_POINTS = 0.5  # that a smaller file may be behind the best one, when no budget is given
USUAL_SLACKS = 2  # and the divergence that it may have, as a multiple of the plain method's
# A file is much worse if it doubles the error, by points within these bounds, or if one class or
# output loses this many.
_NOTABLE_POINTS, _NOTABLE_PART_POINTS = (2, 5), 10
_NAMED = 5  # of the classes that could not be checked


class Candidate(NamedTuple):
    made: Subject  # with each layer's origin
    file: CompressedModel
    decoded: Subject  # what is judged
    used: dict[str, int]  # of each limit

    @classmethod
    def of(cls, subject: Subject, limits: Limits) -> "Candidate":
        file = CompressedModel(limits.ranged(subject).encode().content)
        decoded = subject.with_stored(file.stored)
        return cls(subject, file, decoded, limits.used(decoded, file.nbytes))


def acceptable(subject: Subject, judge: Judge, best: float) -> bool:
    """Without a budget: whether it is about as good as a file that adds `best` points."""
    accurate = not judge.labelled or judge.points(subject) <= best + USUAL_POINTS
    return accurate and is_faithful(subject, judge)


def is_faithful(subject: Subject, judge: Judge) -> bool:
    close = judge(subject).divergence <= USUAL_SLACKS * judge.slack * judge.trust
    return close and judge.keeps_parts(subject, USUAL_POINTS)


def choose(candidates: Mapping[str, Candidate], settings: Settings, judge: Judge | None) -> str:
    """The most accurate file within a size budget, the smallest within the error's, and with
    neither, the smallest that is about as good as the best."""
    subjects = {name: c.decoded for name, c in candidates.items() if not c.decoded.is_constant}
    given = " and ".join(f"{key}={most}" for key, most in settings.limits.items())
    require(subjects, f"No working model fits in {given or 'these settings'}: no weight was left.")
    sizes = {name: candidates[name].file.nbytes for name in subjects}
    loads = {name: load(candidates[name].used, settings.limits) for name in subjects}
    if min(loads.values()) > 1:
        raise BcdlError(_missed(candidates[min(loads, key=loads.__getitem__)].used, settings))
    subjects = {name: each for name, each in subjects.items() if loads[name] <= 1}
    if judge is None:
        return next(iter(subjects))

    allowed = settings.max_error_increase

    def rank(name: str) -> tuple[bool, float, float]:
        quality = judge(subjects[name])
        by_metric = judge.labelled or judge.goal.metric is not None
        lost_a_part = not judge.keeps_parts(subjects[name], max(allowed or 0, USUAL_POINTS))
        smooth = quality.loss if judge.goal.knows_loss else quality.divergence
        return lost_a_part, judge.increase(subjects[name]) * by_metric, smooth

    if allowed is not None:
        nearest = min(subjects, key=lambda name: judge.increase(subjects[name]))
        if judge.increase(subjects[nearest]) > allowed:
            raise BcdlError(
                f"No model stays within max_error_increase={allowed}. The nearest added "
                f"{judge.in_words(subjects[nearest])}, at {sizes[nearest]} bytes."
            )
        subjects = {
            name: each for name, each in subjects.items() if judge.increase(each) <= allowed
        }
    if settings.size_limits:
        return min(subjects, key=rank)
    if allowed is not None:
        return min(subjects, key=lambda name: (rank(name)[0], sizes[name]))
    faithful = {name: each for name, each in subjects.items() if is_faithful(each, judge)}
    if not faithful:
        return min(subjects, key=lambda name: judge(subjects[name]).divergence)
    best = min(map(judge.points, faithful.values()))
    good = (name for name, each in faithful.items() if acceptable(each, judge, best))
    return min(good, key=sizes.__getitem__)


def _missed(used: Mapping[str, int], settings: Settings) -> str:
    missed = {key: most for key, most in settings.limits.items() if used[key] > most}
    given = " and ".join(f"{key}={most}" for key, most in missed.items())
    took = spelled({key: used[key] for key in missed})
    return f"No working model fits in {given}. The nearest was {took}."


def last_check(subject: Subject, judge: Judge | None, allowed: float | None) -> Check:
    if judge is None:
        return Check("unchecked")
    before, after = judge.baseline, judge(subject)
    losses = losses_by_part(before.parts, after.parts)
    rises = {name: after.parts[name].error - part.error for name, part in before.parts.items()}
    # A loss beyond chance comes first. Among the rest, the largest is shown.
    name = max(losses or rises, key=lambda name: (max(losses.get(name, 0), 0), rises[name]))
    old, new = before.parts[name], after.parts[name]
    held, counts = len(judge.val.examples), before.scores.counts
    witnessed = judge.witnesses is not None and old.count > counts.get(name, 0)
    worst = Worst(name, old.kind, old.error, new.error, witnessed)
    low, high = _NOTABLE_POINTS
    notable = min(max(before.scores.error, low), high) if judge.labelled else 2 * high
    notable = max(notable, 0 if callable(judge.goal.metric) else allowed or 0)
    close = after.scores.error - before.scores.error <= notable + 1e-9
    close = close and max(losses.values(), default=0) <= max(_NOTABLE_PART_POINTS, 2 * notable)
    rare = [name for name, count in counts.items() if count < FEWEST_ANSWERS]
    errors = before.scores.error, after.scores.error
    figures = held, judge.labelled, *errors, worst, len(rare), tuple(rare[:_NAMED])
    examples = held + (len(judge.witnesses.examples) if judge.witnesses else 0)
    if close and max(examples, *(part.count for part in before.parts.values())) < FEWEST_ANSWERS:
        return Check("unchecked", *figures)
    if judge.labelled and before.scores.at_chance:
        return Check("chance", *figures)
    return Check("close" if close else "worse", *figures)


def warnings_of(check: Check, settings: Settings) -> Iterator[str]:
    if check.verdict == "unchecked":
        remedy = "more" if check.examples else "data, or inputs without labels as calibration"
        yield f"{check} Give {remedy}."
    elif check.verdict == "chance":
        yield (
            "Even uncompressed, the model does no better than a constant answer. Check that the "
            "inputs are scaled and the targets numbered as in its training. If they are, train it "
            "more, on more data, or with less weight on the KL (train.kl_weight)."
        )
    elif check.verdict == "worse":
        keys = (*settings.limits, "bits", "step", "threshold", "max_error_increase")
        given = [f"{key}={value}" for key in keys if (value := getattr(settings, key)) is not None]
        cause = " and ".join(given) or "too little data to choose on"
        yield (
            f"The file is much worse than the model. {check} The likely cause is {cause}. "
            + ("Loosen that, or tune for more epochs." if given else "Give more, or try bits=8.")
        )

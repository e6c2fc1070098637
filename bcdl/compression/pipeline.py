"""The one way from a model to its file: prune, quantize, fine-tune, encode, evaluate.

`plan` turns a job's options into stages, and `run` runs them. A stage takes a network and gives
one back. Each quantised one is encoded, and the budget keeps the best of those files.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from bcdl.codec.file import decode, with_check
from bcdl.compression.budget import Encoded
from bcdl.compression.calibrate.calibration import calibrate
from bcdl.compression.evaluate.speed import speed_of
from bcdl.compression.finetune.polish import polish
from bcdl.compression.finetune.recover import recover
from bcdl.compression.finetune.retrain import retrain
from bcdl.compression.job import Job, isolated
from bcdl.compression.network.base import Network
from bcdl.compression.prune.channels import narrow
from bcdl.compression.prune.groups import remove_dead_groups, remove_groups
from bcdl.compression.prune.threshold import prune
from bcdl.compression.quantize.for_gguf import round_to_blocks
from bcdl.compression.quantize.nearest import round_to_nearest
from bcdl.compression.runtime import add_graph, round_by_rows
from bcdl.errors import WorseError
from bcdl.model import CompressedModel
from bcdl.tasks.check import Check
from bcdl.tasks.speed import Speed

_LONG = 1000  # updates; fewer, or a calibration set's, cannot win back what error feedback gains


class Stage(NamedTuple):
    name: str  # of its result
    does: str
    apply: Callable[[Job, Network], Network]
    takes: str | None = None  # an earlier result, if not the last


_PRUNE = Stage("pruned", "prune: zero the weights that the posterior finds noisy", prune)
_DEAD = Stage("pruned", "prune: remove the heads, units and channels that died", remove_dead_groups)
_GROUPS = Stage("pruned", "prune: remove heads, units and channels, and refit", remove_groups)
_RECOVER = Stage("pruned", "fine-tune: train what remains, in floats", recover)
_NARROW = Stage("narrowed", "prune: remove channels, if no schedule fits max_ram", narrow)
_GRAPH = Stage("pruned", "export: make the graph for ONNX Runtime", add_graph)
_BY_ROWS = Stage("plain", "quantize: round each weight to its row's nearest step", round_by_rows)
_BY_BLOCKS = Stage(
    "plain", "quantize: round each weight to its block's nearest level", round_to_blocks
)
_NEAREST = Stage("plain", "quantize: round each weight to the nearest step", round_to_nearest)
_CALIBRATE = Stage("calibrated", "quantize: refit each layer, and round by GPTQ", calibrate)
_RETRAIN = Stage("tuned", "fine-tune: train the integers against loss plus size", retrain, "pruned")
_POLISH = Stage("tuned", "fine-tune: train each row's step and bias", polish)


def plan(job: Job) -> list[Stage]:
    settings, tune, data = job.settings, job.settings.tune, job.data
    stages = [_PRUNE] if job.posteriors.scores else []
    if narrows := (settings.max_compute or 1) < 1:
        stages += [_GROUPS, _RECOVER] if job.tunes else [_GROUPS]
    elif stages and settings.weights_only and settings.runtime != "gguf":
        stages.append(_DEAD)  # a graph sheds its dead units at every stage
    if settings.max_ram:
        stages.append(_NARROW)
    if settings.runtime == "onnx":
        stages.append(_GRAPH)
    if settings.runtime and (not data or data.train is data.val):
        return [*stages, _BY_ROWS if settings.runtime == "onnx" else _BY_BLOCKS]

    # A posterior says how to round already, and `step` asks for that method.
    by_posterior = settings.step or (job.posteriors.variances and data and data.labelled)
    if not data or data.train is data.val or (by_posterior and not settings.runtime):
        return [*stages, _NEAREST, _RETRAIN] if job.tunes else [*stages, _NEAREST]
    reshapes = tune.normalise or tune.mac_weight or (tune.tile or 1) > 1
    if not job.tunes or (narrows and not reshapes):
        return [*stages, _CALIBRATE]

    long = data.labelled and tune.epochs * len(data.train) >= _LONG * tune.batch_size
    retrains = long or reshapes or tune.lr or job.teacher is not None
    return [*stages, _CALIBRATE, _RETRAIN if retrains else _POLISH]


@dataclass(frozen=True)
class Result:
    networks: dict[str, Network]  # after each stage
    files: dict[str, Encoded]  # of those that are quantised
    chosen: str
    failure: str | None  # why it must not be used, unless `allow_worse` is given
    speed: Speed | None  # if groups were removed

    @property
    def file(self) -> CompressedModel:
        return self.files[self.chosen].file

    def accepted(self) -> CompressedModel:
        if self.failure:
            raise WorseError(self.failure, self.file)
        return self.file


@isolated()
def run(job: Job, say: Callable[[str], None] = print) -> Result:
    """Tells the stages through `say`, and runs them."""
    stages = plan(job)
    steps = [stage.does for stage in stages]
    steps += ["encode: entropy-code the integers", f"evaluate: {_evaluation(job)}"]
    say("\n".join(f"  {number}. {step}" for number, step in enumerate(steps, 1)))

    network, networks, files = job.dense, {"pruned": job.dense}, {}
    for stage in stages:
        network = networks[stage.name] = stage.apply(job, networks.get(stage.takes or "", network))
        if network.is_quantised:
            files[stage.name] = _checked(job, job.budget.encode(network))

    if job.journal:
        shutil.rmtree(job.journal, ignore_errors=True)
    chosen = job.budget.choose(files)
    if "tuned" in files and chosen != "tuned":
        job.notes += job.budget.passed_over(files["tuned"], files[chosen], chosen)
    failure = _failure(job, files[chosen].file)
    if failure and job.settings.allow_worse:
        job.notes.append(failure)
        failure = None
    speed = speed_of(job.dense, files[chosen].decoded, job.example) if job.narrowed else None
    if speed:
        say(str(speed))
    failure = failure and f"{failure} allow_worse accepts it as it is."
    return Result(networks, files, chosen, failure, speed)


def _evaluation(job: Job) -> str:
    if not job.data:
        return "nothing, as there is no data"
    return f"compare the decoded file with the model, on {len(job.data.val):,} {job.data.val_is}"


def _checked(job: Job, encoded: Encoded) -> Encoded:
    """With its verdict in the file."""
    file = encoded.file
    file.check = job.evaluator.check(encoded.decoded) if job.evaluator else Check("unchecked")
    file.content = with_check(file.content, file.check)
    if file.weights_only and file.state.is_large:  # its tensors still point into the old bytes
        file.stored = decode(file.content).model
    return encoded


def _failure(job: Job, file: CompressedModel) -> str | None:
    """Any other doubt about the file becomes a note."""
    check, examples = file.check, job.budget.limits.examples
    assert check
    if check.verdict == "worse":
        if not job.steady:
            return (
                f"{check} The model gives other outputs at each call, even in evaluation mode. "
                "Turn its sampling or its state off while it is compressed."
            )
        given = job.settings.constraints
        remedy = f"Loosen {given}" if given else "Give more data, or try bits=8"
        return f"{check} {remedy}{', or tune for more epochs' * job.tunes}."
    if check.verdict == "unchecked":
        remedy = "more" if check.examples else "data, or inputs without labels as calibration"
        job.notes.append(f"{check} Give {remedy}.")
    if check.verdict == "chance":
        job.notes.append(
            "Even uncompressed, the model does no better than a constant answer. Check that the "
            "inputs are scaled and the targets numbered as in its training. If they are, train it "
            "more, on more data, or with less weight on the KL (train.kl_weight)."
        )
    if job.budget.limits.for_firmware:
        try:
            file.to_integer(examples)
        except WorseError as error:
            return str(error).rpartition(" allow_worse")[0]
    return None

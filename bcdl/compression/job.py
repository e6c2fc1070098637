"""What the stages work from: the captured model, its data, and what may be spent."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import nn

from bcdl.capture.calls import Inputs, as_array, outputs_for, tensors_in
from bcdl.capture.lower import lower
from bcdl.capture.output import Choice, keep_output
from bcdl.capture.precision import in_float32
from bcdl.capture.state import pageable, require_few_enough_weights
from bcdl.codec import RUNTIME_LIMIT
from bcdl.compression.budget import Budget
from bcdl.compression.data import Data
from bcdl.compression.evaluate.criterion import Scoring
from bcdl.compression.evaluate.evaluator import Evaluator
from bcdl.compression.evaluate.task import task_of
from bcdl.compression.finetune.norms import check_normalises
from bcdl.compression.finetune.tiles import check_takes_tiles
from bcdl.compression.limits import Limits
from bcdl.compression.network.base import Network
from bcdl.compression.network.graph import GraphNetwork
from bcdl.compression.network.module import ModuleNetwork
from bcdl.compression.prune.posteriors import Posteriors
from bcdl.compression.quantize.equalise import equalised
from bcdl.compression.quantize.for_gguf import for_gguf
from bcdl.compression.quantize.for_onnx import smoothed
from bcdl.compression.settings import Settings
from bcdl.data.examples import Source
from bcdl.data.usual import measure_usual
from bcdl.errors import BcdlError, require
from bcdl.export.ort import require_onnx
from bcdl.graph.build import Build
from bcdl.graph.limits import MAX_MAGNITUDE
from bcdl.graph.program import Signature
from bcdl.groups.narrowing import remembered
from bcdl.methods.convert import freeze, frozen_copy

_USUAL_SAMPLE = 10_000  # examples that the usual range of inputs is measured on


@contextmanager
def isolated() -> Iterator[None]:
    """A job seeds torch, needs gradients, and must see each op of a compiled model. The caller's
    own run goes on afterwards as it was."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if "torch._dynamo" in sys.modules:  # or else nothing is compiled, and it is slow to import
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@dataclass(eq=False)
class Job:
    settings: Settings
    example: Inputs  # as `dense` takes it
    data: Data | None
    dense: Network  # the posterior means, before any stage
    parameters: int
    posteriors: Posteriors
    budget: Budget
    steady: bool  # the model gives the same outputs at each call
    teacher: nn.Module | None
    seed: int
    checkpoint: Path | None  # of fine-tuning
    # What the stages have to tell:
    notes: list[str] = field(default_factory=list)
    threshold: float | None = None
    step: float | None = None
    narrowed: Network | None = None  # the floats that are left once groups have gone

    @classmethod
    @isolated()
    def of(
        cls,
        model: nn.Module,
        example: Inputs,
        settings: Settings,
        data: Data | None = None,
        scoring: Scoring = Scoring(),  # noqa: B008
        *,
        teacher: nn.Module | None = None,
        signature: Signature | None = None,
        seed: int = 0,
        checkpoint: Path | None = None,
        output: Choice | None = None,
        attachments: Mapping[str, bytes] | None = None,
    ) -> "Job":
        """Finds every mistake that can be found before the work. `example` is a batch on the
        device to work on, and `signature` says how its owner stores it."""
        if not settings.weights_only:
            require_few_enough_weights(model)
        require(
            settings.runtime != "gguf" or attachments,
            "runtime=gguf needs the model's config and tokenizer. Use net=hub, or in Python give "
            "processor=tokenizer.",
        )
        if settings.runtime == "onnx":
            require_onnx("runtime=onnx", "onnxscript")
        require(
            data or settings.max_error_increase is None,
            "max_error_increase is measured on validation data. Pass data or calibration too.",
        )
        require(
            data or settings.max_compute in (None, 1),
            "max_compute finds what to remove from examples. Pass data or calibration too.",
        )
        device = next(tensors_in(example)).device
        frozen = frozen_copy(model, False, pageable(model) if settings.weights_only else ())
        frozen = keep_output(frozen, output)
        original = in_float32(frozen, device, pageable(frozen) if settings.weights_only else ())
        first = _first_output(original, example)
        steady = _is_near(first, _first_output(original, example))
        data = data and data.for_outputs(first[0].numel() if first.dim() and len(first) else 1)
        if teacher is not None:
            teacher = in_float32(keep_output(freeze(teacher, prune=False), output), device)
            shapes = [tuple(y.shape[1:]) for y in (_first_output(teacher, example), first)]
            message = "The teacher's outputs have the shape {}, not {}.".format(*shapes)
            require(shapes[0] == shapes[1], message)

        dense: Network
        if settings.weights_only:
            dense = ModuleNetwork.of(frozen)
            state = replace(dense.state, attachments=attachments or {})
            dense = dense.with_stored(remembered(frozen).attached_to(state))
            dense = for_gguf(dense) if settings.runtime == "gguf" else dense
        else:
            dense = _graph(original, example, signature, data, settings.build)
        task, known = task_of(original, dense, example, data.telling if data else None, scoring)
        evaluator = None
        if data:
            evaluator = Evaluator(original, task, known, scoring, data, settings.max_error_increase)
            task = evaluator.task
        dense, scales = equalised(dense.with_task(task if known else None), example, data)
        if settings.runtime == "onnx" and settings.weights_only and data:
            dense, more = smoothed(dense, data.train)
            scales |= {name: scales.get(name, 1) * scale for name, scale in more.items()}

        if (settings.tune.tile or 1) > 1:
            check_takes_tiles(dense)
        if data and settings.tune.normalise:
            check_normalises(dense, len(data.train), settings.tune.batch_size)
        budget = Budget(
            settings, Limits.of(settings, dense, data.train if data else None), evaluator
        )
        parameters = sum(parameter.numel() for parameter in frozen.parameters())
        posteriors = Posteriors.of(model, dense, scales)
        require(
            settings.threshold is None or posteriors.scores,
            "This method gives no pruning scores, so threshold has no effect. Leave it out.",
        )
        dense.require_alive("Training", "Train on more data, or with less weight on the KL")
        example = dense.taking(example, data.train) if data else example
        found = dense, parameters, posteriors, budget, steady
        return cls(settings, example, data, *found, teacher, seed, checkpoint)

    @property
    def followed(self) -> Network:
        """What rounding stays close to."""
        return self.narrowed or self.dense

    def follow(self, narrowed: Network) -> Network:
        """Finer steps cannot win back what narrowing lost, so the tolerance counts from here."""
        self.narrowed, self.budget = narrowed, replace(self.budget, base=narrowed)
        return narrowed

    @property
    def evaluator(self) -> Evaluator | None:
        return self.budget.evaluator

    @property
    def journal(self) -> Path | None:
        """The folder in which a long calibration keeps what it has done."""
        return self.checkpoint and self.checkpoint.with_name("calibration.partial")

    @property
    def train(self) -> Source | None:
        return self.data.train if self.data else None

    @property
    def limit(self) -> int:
        """The largest integer that a weight may be."""
        # Integer C multiplies bytes as they lie in flash, where wider weights would double it.
        bits = self.settings.bits or (8 if self.settings.optimize == "speed" else None)
        most = RUNTIME_LIMIT if self.settings.runtime == "onnx" else MAX_MAGNITUDE
        return most if bits is None else min(2 ** (bits - 1) - 1, most)

    @property
    def tunes(self) -> bool:
        asked = self.data and self.data.tunes and self.settings.tune.epochs
        return bool(asked) and self.settings.runtime != "gguf"


@torch.no_grad()
def _first_output(model: nn.Module, example: Inputs) -> torch.Tensor:
    try:
        return outputs_for(model, example)[0]
    except BcdlError:
        raise
    except Exception as error:
        shapes = " and ".join(str(tuple(x.shape[1:])) for x in tensors_in(example))
        keywords = (
            " A dict is passed as keywords, less any `labels`, which are taken for targets. For a "
            "model that takes the dict itself, give (batch,)."
        )
        raise BcdlError(
            f"The model cannot run on examples of shape {shapes}: {error}"
            + keywords * isinstance(example, dict)
        ) from error


def _is_near(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-3, atol=1e-5, equal_nan=True)


def _graph(
    model: nn.Module, example: Inputs, signature: Signature | None, data: Data | None, build: Build
) -> GraphNetwork:
    program = replace(lower(model, example, signature), build=build)
    if data:
        batches = data.train.as_stored().at_most(_USUAL_SAMPLE).batches()
        usual = measure_usual(as_array(next(tensors_in(x))) for x, _ in batches)
        program = replace(program, signature=replace(program.signature, usual=usual))
    return GraphNetwork(program)

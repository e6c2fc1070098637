"""`bcdl eval`: eval.json, for a trained run or a `.bcdl` file."""

from collections.abc import Callable
from dataclasses import replace
from math import prod

from torch import nn

from bcdl.data.dataset import Dataset
from bcdl.errors import require
from bcdl.model import CompressedModel
from bcdl.runs.commands.build import seed_everything, trained_model
from bcdl.runs.commands.datasets import check_fits, job_dataset, load_dataset, unfamiliar_examples
from bcdl.runs.commands.held_out import kept_apart, seen_by
from bcdl.runs.config.schema import Config
from bcdl.runs.store.job import Job
from bcdl.runs.store.records import EvalRecord
from bcdl.runs.store.sources import open_model, trained_run
from bcdl.runs.terminal import percent, print_parts, print_table, shown
from bcdl.tasks.novelty import Novelty
from bcdl.tasks.task import Task
from bcdl.training.metrics import Predictor

_SCALED = 6  # standardised values, and those from 0 to 1, stay below this


def main(job: Job) -> float:
    if not job.config.file:
        dataset = job_dataset(job)
        model = trained_model(trained_run(str(job.config.run), "run"), dataset)
        return evaluate_model(job, model, dataset)

    compressed = open_model(job.config.file)
    dataset, task = data_for_file(compressed, job.config, lambda: job_dataset(job))
    return _evaluate(job, dataset, Predictor.of_file(compressed, task))


def data_for_file(
    compressed: CompressedModel, config: Config, load: Callable[[], Dataset]
) -> tuple[Dataset, Task]:
    """Loads the config's data for the file's task, and refuses data that does not fit."""
    name = shown(str(config.file))
    program, signature = compressed.program, compressed.program.signature
    require(
        len(program.input_shapes) == 1 and len(program.output_shape) <= 1,
        f"{name} takes several inputs or gives a map of outputs, and data sets here do not. "
        "Measure it in Python, with bcdl.load(FILE).predict.",
    )
    config.task = config.task or (compressed.task.kind if compressed.task else None)
    dataset = load()
    dataset = kept_apart(dataset, seen_by([config.file], config, dataset, load_dataset), config)
    ends_in_chances = program.ends_in_softmax or program.ends_in_sigmoid
    task = compressed.task or Task(dataset.task.kind, probabilities=ends_in_chances)
    names = task.named(prod(program.output_shape))
    if not (task.names or task.has_classes) and len(names) == dataset.outputs:
        names = dataset.task.named(dataset.outputs)
    require(
        not signature.rate or dataset.signature.rate in (0, signature.rate),
        f"{name} takes sound at another sample rate. Add data.rate={signature.rate}.",
    )
    check_fits(name, dataset, signature.net_shape, signature.feature_names, task.kind, names)
    task = replace(
        task,
        names=dataset.task.names,
        probabilities=task.probabilities and task.kind != "regression",
    )
    require(
        signature.shape == dataset.signature.shape or not signature.pixels,
        f"{name} takes examples stored as {signature.shape}, but the data stores them as "
        f"{dataset.signature.shape}. Give data with its axes in that order.",
    )
    usual = signature.usual
    require(
        not signature.pixels or dataset.test.inputs.max() > 1,
        f"{name} takes pixels from 0 to 255, and no value of this data is above 1. "
        "Give the pixels unscaled.",
    )
    require(
        signature.pixels or not dataset.signature.pixels or not usual or usual.high > _SCALED,
        f"{name} takes values that are scaled already, and this data holds pixels from 0 to 255. "
        "Save them as float32, scaled as the model takes them.",
    )
    return dataset, task


def evaluate_model(job: Job, model: nn.Module, dataset: Dataset) -> float:
    return _evaluate(job, dataset, Predictor.of_model(model, dataset.task, job.config.samples))


def _evaluate(job: Job, dataset: Dataset, predictor: Predictor) -> float:
    samples, unfamiliar = job.config.samples, unfamiliar_examples(job.config, dataset)
    seed_everything(job.config.seed)
    val, test = predictor.scores(dataset.val), predictor.scores(dataset.test)
    result = EvalRecord.of(dataset.task, val, test, nll=test.nll, ece=test.ece, samples=samples)
    if unfamiliar:
        result.unfamiliar = Novelty.of(*map(predictor.entropies, (unfamiliar, dataset.test)))
    result.write(job.folder / "eval.json")
    how = f"{samples} samples" if samples else "the file" if job.config.file else "posterior mean"
    row = [how, percent(val.error), percent(test.error), f"{test.nll:.4f}", f"{test.ece:.4f}"]
    columns = len(row) - (dataset.task.kind == "regression")  # which states no confidence
    print(f"\nEvaluated into {shown(job.home / 'eval.json')}\n")
    print_table(["prediction", "val error", "test error", "NLL", "ECE"][:columns], [row[:columns]])
    print_parts({"test": test.metrics})
    if novelty := result.unfamiliar:
        print(
            f"\nMean entropy: {novelty.test_entropy:.3f} nats on the test set, "
            f"{novelty.entropy:.3f} on {novelty.examples:,} unfamiliar examples. "
            f"AUROC: {novelty.auroc:.3f}."
        )
    return val.error

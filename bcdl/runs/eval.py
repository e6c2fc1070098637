"""`bcdl eval`: eval.json, for a trained run or a `.bcdl` file."""

from collections.abc import Callable
from functools import partial

from torch import nn

from bcdl.data.dataset import Dataset
from bcdl.data.examples import Examples
from bcdl.errors import require
from bcdl.runs.build import check_fit, job_dataset, seed_everything, trained_model
from bcdl.runs.files import open_model
from bcdl.runs.job import Job
from bcdl.runs.records import (
    EvalRecord,
)
from bcdl.runs.terminal import percent, print_table, shown
from bcdl.runs.trained import trained_run
from bcdl.training.metrics import Scores, evaluate, evaluate_file


def main(job: Job) -> float:
    if not job.config.file:
        dataset = job_dataset(job)
        model = trained_model(trained_run(str(job.config.run), "run"), dataset)
        return evaluate_model(job, model, dataset)

    compressed, name = open_model(job.config.file), shown(job.config.file)
    dataset = job_dataset(job)
    signature = compressed.program.signature
    check_fit(name, list(signature.net_shape), list(compressed.class_names), dataset)
    require(
        signature.shape == dataset.signature.shape or not signature.pixels,
        f"{name} takes examples stored as {signature.shape}, but the data stores them as "
        f"{dataset.signature.shape}. Give data with its axes in that order.",
    )
    if signature.pixels != dataset.signature.pixels:
        scaled = "the file" if signature.pixels else "the data"
        print(f"Note: only {scaled} is marked as pixels from 0 to 255. Values go in as stored.")
    return _evaluate(job, dataset, partial(evaluate_file, compressed))


def evaluate_model(job: Job, model: nn.Module, dataset: Dataset) -> float:
    return _evaluate(job, dataset, partial(evaluate, model, samples=job.config.samples))


def _evaluate(job: Job, dataset: Dataset, score: Callable[[Examples], Scores]) -> float:
    samples = job.config.samples
    seed_everything(job.config.seed)
    val, test = score(dataset.val), score(dataset.test)
    result = EvalRecord(
        test_error=test.error,
        val_error=val.error,
        nll=test.nll,
        ece=test.ece,
        calibration=test.calibration,
        samples=samples,
    )
    result.write(job.folder / "eval.json")
    how = f"{samples} samples" if samples else "the file" if job.config.file else "posterior mean"
    row = [how, percent(val.error), percent(test.error), f"{test.nll:.4f}", f"{test.ece:.4f}"]
    print(f"\nEvaluated into {shown(job.home / 'eval.json')}\n")
    print_table(["prediction", "val error", "test error", "NLL", "ECE"], [row])
    return val.error

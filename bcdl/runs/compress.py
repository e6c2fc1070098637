"""`bcdl compress`: model.bcdl, plain.bcdl and compress.json."""

from pathlib import Path

from torch import nn

from bcdl.compression import pipeline
from bcdl.compression.summary import summarise
from bcdl.data.dataset import Dataset
from bcdl.errors import printable
from bcdl.runs import teacher
from bcdl.runs.build import example_of, job_dataset, seed_everything, trained_model
from bcdl.runs.job import Job
from bcdl.runs.records import (
    CompressRecord,
)
from bcdl.runs.terminal import command_line, dashed, percent, print_table, shown
from bcdl.runs.trained import trained_run


def main(job: Job) -> float | None:
    dataset = job_dataset(job)
    model = trained_model(trained_run(str(job.config.run), "run"), dataset)
    teacher.check(job.config, dataset)
    return compress(job, model, dataset)


def compress(job: Job, model: nn.Module, dataset: Dataset) -> float | None:
    """Writes the files, and returns the validation error of model.bcdl."""
    config = job.config
    logits = teacher.logits(job, dataset)
    print(f"\nCompressing into {shown(job.home)}")
    seed_everything(config.seed)
    outcome = pipeline.run(
        model,
        example_of(dataset),
        config.settings,
        signature=dataset.signature,
        task=dataset.task,
        train=dataset.train,
        val=dataset.val,
        teacher=logits,
        seed=config.seed,
        checkpoint=job.folder / "tuning.pt",
    )
    summary = CompressRecord(**summarise(outcome, dataset.val, dataset.test))
    outcome.plain.save(job.folder / "plain.bcdl")
    outcome.best.save(job.folder / "model.bcdl")
    summary.write(job.folder / "compress.json")
    _print_summary(summary, job.home / "model.bcdl")
    return summary.val_error


def _print_summary(summary: CompressRecord, file: Path) -> None:
    rows = [
        [
            stage.name,
            dashed(stage.units),
            dashed(stage.bits),
            f"{'~' if stage.estimate else ''}{stage.bytes:,}",
            "" if stage.macs is None else f"{stage.macs:,}",
            percent(stage.val_error),
            percent(stage.test_error),
        ]
        for stage in summary.stages
    ]
    print()
    header = ["stage", "units", "bits", "bytes", "multiply-adds", "val error", "test error"]
    print_table(header, rows, left=3)
    print("  ~ marks an estimate. The other sizes are the lengths of real files.\n")
    rates = ", ".join(f"{name} {rate:.1f}x" for name, rate in summary.estimated_rates.items())
    print(f"The paper's rates, estimates without biases, indices or headers: {rates}")
    for note in summary.notes:
        print(f"Note: {printable(note)}")
    print(
        f"\n{shown(file)}: {summary.bytes:,} bytes, "
        f"{summary.dense_bytes / summary.bytes:.1f}x smaller than dense, "
        f"{percent(summary.test_error)} test error"
    )
    print(f"\nNext: {command_line('export', 'format=c', file=file)}")

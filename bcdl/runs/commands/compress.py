"""`bcdl compress`: model.bcdl, the files that it was chosen from, and compress.json."""

from pathlib import Path

from torch import nn

from bcdl.compression import pipeline
from bcdl.compression.goal import Goal
from bcdl.compression.limits import spelled
from bcdl.compression.pipeline import Data
from bcdl.data.dataset import Dataset
from bcdl.errors import printable
from bcdl.runs.commands import teacher
from bcdl.runs.commands.build import build_model, seed_everything, trained_model
from bcdl.runs.commands.datasets import example_of, job_dataset
from bcdl.runs.commands.summary import summarise
from bcdl.runs.store.job import Job
from bcdl.runs.store.records import CompressRecord
from bcdl.runs.store.trained import trained_run
from bcdl.runs.terminal import command_line, dashed, percent, print_parts, print_table, shown
from bcdl.training.norms import with_quiet_norms


def main(job: Job) -> float | None:
    dataset = job_dataset(job)
    if job.config.run:
        model = trained_model(trained_run(job.config.run, "run"), dataset)
    else:
        model = build_model(job.config, dataset, converted=False)
    teacher.check(job.config, dataset)
    return compress(job, model, dataset)


def compress(job: Job, model: nn.Module, dataset: Dataset) -> float | None:
    """Writes the files, and returns the validation error of model.bcdl."""
    config, task = job.config, dataset.task
    taught_by = teacher.model(job, dataset)
    print(f"\nCompressing into {shown(job.home)}")
    seed_everything(config.seed)
    trained_here = bool(config.run) or job.record.command == "run"
    # A checkpoint of the first release was tuned from the statistics of training.
    if trained_here and config.version > 1:
        model = with_quiet_norms(model, dataset.train, dataset.val, task)
    weights = config.train.class_weights if trained_here else None
    knows_loss = trained_here or config.tune.distill not in (None, 1)
    outcome = pipeline.run(
        model,
        example_of(dataset),
        config.settings,
        Data(dataset.train, dataset.val),
        Goal(task.kind, task.names, config.metric, None, weights, knows_loss),
        signature=dataset.signature,
        teacher=taught_by,
        seed=config.seed,
        checkpoint=job.folder / "tuning.pt",
    )
    summary = summarise(outcome, dataset)
    for name, candidate in outcome.candidates.items():
        candidate.file.save(job.folder / f"{name}.bcdl")
    outcome.best.save(job.folder / "model.bcdl")
    summary.write(job.folder / "compress.json")
    _print_summary(summary, job.home / "model.bcdl", outcome.candidates[outcome.chosen].used)
    return summary.val_error


def _print_summary(summary: CompressRecord, file: Path, used: dict[str, int]) -> None:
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
    for layer in (layer for layer in summary.layers if layer.tile > 1):
        square = f"{layer.tile} x {layer.tile}"
        print(f"Layer {printable(layer.name)} has one weight for {square} inputs (tune.tile).")
    rates = ", ".join(f"{name} {rate:.1f}x" for name, rate in summary.estimated_rates.items())
    print(f"The paper's rates, estimates without biases, indices or headers: {rates}")
    assert summary.check
    assert summary.dense_test_metrics
    assert summary.test_metrics
    print_parts({"model's test": summary.dense_test_metrics, "file's test": summary.test_metrics})
    print(f"\n{summary.check}")
    for note in summary.notes:
        print(f"Note: {printable(note)}")
    error = "of the test variance unexplained" if summary.task == "regression" else "test error"
    print(
        f"\n{shown(file)}, the {summary.chosen} file: {summary.bytes:,} bytes, "
        f"{summary.dense_bytes / summary.bytes:.1f}x smaller than dense, "
        f"{percent(summary.test_error)} {error}"
    )
    for_c = {key: count for key, count in used.items() if key != "max_bytes"}
    if for_c:
        print(f"Its integer C takes at most {spelled(for_c)}.")
    if summary.check.verdict == "close":
        export = ["format=safetensors" if summary.macs is None else "format=c"]
        export += ["integer=true"] * bool(for_c.keys() - {"max_macs"})
        print(f"\nNext: {command_line('export', *export, file=file)}")
    else:
        print("\nDo not use this file as it is: see the note above.")

"""`bcdl compress`: model.bcdl, the file of each stage, and compress.json."""

from pathlib import Path

from torch import nn

from bcdl.compression import pipeline
from bcdl.compression.budget import Encoded
from bcdl.compression.data import Data
from bcdl.compression.evaluate.criterion import Scoring
from bcdl.compression.job import Job as Compression
from bcdl.compression.limits import spelled
from bcdl.compression.settings import Tuning
from bcdl.data.dataset import Dataset
from bcdl.errors import printable
from bcdl.model import CompressedModel
from bcdl.runs.commands import hub, teacher
from bcdl.runs.commands.build import build_model, seed_everything, trained_model
from bcdl.runs.commands.datasets import example_of, job_dataset
from bcdl.runs.commands.summary import summarise
from bcdl.runs.store.folders import WORSE
from bcdl.runs.store.job import Job
from bcdl.runs.store.records import CompressRecord
from bcdl.runs.store.sources import trained_run
from bcdl.runs.terminal import command_line, dashed, percent, print_parts, print_table, shown
from bcdl.tasks.check import CALIBRATION, GIVEN, VALIDATION
from bcdl.training.norms import with_quiet_norms


def main(job: Job) -> float | None:
    if job.config.from_hub:
        return _from_hub(job)
    trains_teacher = job.config.teacher.net or job.config.teacher.model
    dataset = job_dataset(job, needs_labels=bool(job.config.run or trains_teacher))
    if job.config.run:
        model = trained_model(trained_run(job.config.run, "run"), dataset)
    else:
        model = build_model(job.config, dataset, converted=False)
    teacher.check(job.config, dataset)
    return compress(job, model, dataset)


def compress(job: Job, model: nn.Module, dataset: Dataset) -> float | None:
    """Writes the files, and returns the validation error of model.bcdl."""
    config, labelled = job.config, dataset.labelled
    taught_by = teacher.model(job, dataset)
    print(f"\nCompressing into {shown(job.home)}")
    seed_everything(config.seed)
    knows_training = labelled and (bool(config.run) or job.record.command == "run")
    # A checkpoint of the first release was tuned from the statistics of training.
    if knows_training and config.version > 1:
        model = with_quiet_norms(model, dataset.train, dataset.val, dataset.task)
    scoring = Scoring(
        dataset.task.kind if labelled else config.task,
        dataset.task.names,
        config.metric,
        class_weights=config.train.class_weights if knows_training else None,
        knows_loss=knows_training or (labelled and config.tune.distill not in (None, 1)),
    )
    # Weights from elsewhere may have been trained on any of the data.
    val_is = CALIBRATION if not labelled else GIVEN if config.init else VALIDATION
    compression = Compression.of(
        model,
        example_of(dataset),
        config.settings,
        Data(dataset.train, dataset.val, val_is, tunes=labelled or _asks_to_tune(job)),
        scoring,
        teacher=taught_by,
        signature=dataset.signature,
        seed=config.seed,
        checkpoint=job.folder / "tuning.pt",
        output=config.output,
    )
    if config.weights_only and dataset.signature.pixels and not config.pixels:
        compression.notes.append(
            "A weights-only file holds no scaling. Give the loaded model pixel / 127.5 - 1, as "
            f"float32 of the shape (N, {', '.join(map(str, dataset.signature.net_shape))})."
        )
    return _written(job, compression, dataset)


def _from_hub(job: Job) -> float | None:
    seed_everything(job.config.seed)
    given = hub.prepare(job, _asks_to_tune(job))
    print(f"\nCompressing into {shown(job.home)}")
    compression = Compression.of(
        given.model,
        given.example,
        job.config.settings,
        given.data,
        given.scoring,
        seed=job.config.seed,
        checkpoint=job.folder / "tuning.pt",
        output=given.output,
        attachments=given.attachments,
    )
    del given  # the job has its own copy of the model
    return _written(job, compression, None)


def _asks_to_tune(job: Job) -> bool:
    return job.config.tune != Tuning() or any(x.startswith("tune.") for x in job.record.overrides)


def _written(job: Job, compression: Compression, dataset: Dataset | None) -> float | None:
    result = pipeline.run(compression)
    summary = summarise(compression, result, dataset)
    name = WORSE if result.failure else "model.bcdl"
    for stage, encoded in () if result.failure else result.files.items():
        encoded.file.save(job.folder / f"{stage}.bcdl")
    result.file.save(job.folder / name)
    summary.write(job.folder / "compress.json")
    _print_stages(summary)
    result.accepted()
    _print_result(summary, job.home / name, result.files[result.chosen])
    return summary.objective


def _print_stages(summary: CompressRecord) -> None:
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
    print_parts({"model's test": summary.dense_test_metrics, "file's test": summary.test_metrics})
    for note in summary.notes:
        print(f"Note: {printable(note)}")


def _usual_format(file: CompressedModel) -> str:
    if file.runtime:
        return file.runtime
    if "config.json" in file.attachments:
        return "transformers"
    return "safetensors" if file.weights_only else "c"


def _print_result(summary: CompressRecord, file: Path, chosen: Encoded) -> None:
    assert summary.check
    error = "of the test variance unexplained" if summary.task == "regression" else "test error"
    print(
        f"\n{printable(summary.check)}\n\n{shown(file)}, the {summary.chosen} file: "
        f"{summary.bytes:,} bytes, {summary.dense_bytes / summary.bytes:.1f}x smaller than dense"
        + f", {percent(summary.test_error)} {error}"
        * (summary.test_error is not None)
    )
    for_c = {key: count for key, count in chosen.used.items() if key != "max_bytes"}
    if for_c:
        print(f"Its integer C takes at most {spelled(for_c)}.")
    if summary.check.verdict == "close":
        export = [f"format={_usual_format(chosen.file)}"]
        quick = export == ["format=c"] and chosen.file.program.build.optimize == "speed"
        export += ["integer=true"] * bool(quick or for_c.keys() - {"max_macs"})
        print(f"\nNext: {command_line('export', *export, file=file)}")
    else:
        print("\nDo not use this file as it is: see the check above.")

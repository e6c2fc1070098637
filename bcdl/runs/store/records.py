"""The JSON files of a job's folder. Each type here both writes and reads its file.

Version 1 is read through the same types, so a field that it lacks has a default.
"""

import io
import json
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, ValidationError

from bcdl.errors import BcdlError
from bcdl.runs.config.line import Line
from bcdl.runs.config.schema import VERSION
from bcdl.runs.terminal import shown
from bcdl.storage import write_atomically
from bcdl.tasks import Kind
from bcdl.tasks.check import Check
from bcdl.tasks.novelty import Novelty
from bcdl.tasks.scores import Metrics, Scores
from bcdl.tasks.speed import Speed
from bcdl.tasks.task import Task

_TaskMetrics = Annotated[  # written without the entries of other tasks
    Metrics, PlainSerializer(lambda m: {k: v for k, v in asdict(m).items() if v is not None})
]


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def write_arrays(path: Path, **arrays: Any) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    write_atomically(path, buffer.getvalue())


class _Checked(BaseModel):
    model_config = ConfigDict(extra="forbid")  # so that no figure is dropped on its way to a file


class Record(_Checked):
    """One file. Python's json carries NaN, infinity and undecodable file names both ways."""

    @classmethod
    def read(cls, path: Path) -> Self:
        remedy = "Restore it, or run the job again."
        try:
            content = json.loads(path.read_bytes())
            if content.pop("version") <= VERSION:
                return cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            fault = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
            raise BcdlError(f"{shown(path)} is damaged ({fault}). {remedy}") from error
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise BcdlError(f"{shown(path)} is damaged. {remedy}") from error
        raise BcdlError(f"{shown(path)} comes from a newer bcdl. Upgrade to read it.")

    def write(self, path: Path) -> None:
        content = {"version": VERSION, **self.model_dump()}
        write_atomically(path, json.dumps(content, indent=2) + "\n")


class JobRecord(Record):
    """job.json."""

    command: str
    status: Literal["running", "finished", "worse", "failed", "interrupted"] = "running"
    error: str | None = None
    overrides: list[str] = []
    choices: dict[str, str | None] = {}
    config_dir: str | None = None
    run: str | None = None  # the trained run that this job reads, relative to the job's folder
    seed: int | None = None
    threads: int | None = None
    processes: int = 1
    device: str | None = None
    versions: dict[str, str] = {}
    data_hash: str | None = None
    source_hashes: dict[str, str] = {}
    started: str = Field(default_factory=now)
    ended: str | None = None
    replaced: str | None = None  # when its results took the place of earlier ones
    seconds: float = 0.0
    objective: float | None = None  # validation error, in percent


class SweepRecord(Record):
    """sweep.json."""

    line: Line


class Measured(Record):
    """What train.json, eval.json and compress.json share. Errors are as `Metrics.error`."""

    task: Kind = "classification"
    test_error: float | None = None  # None where there was nothing to measure it on
    val_error: float | None = None
    test_metrics: _TaskMetrics | None = None
    val_metrics: _TaskMetrics | None = None
    calibration: list[dict[str, float | int]] = []  # `Scores.calibration`, on the test set

    @classmethod
    def of(cls, task: Task, val: Scores, test: Scores, **own: Any) -> Self:
        return cls(
            task=task.kind,
            test_error=test.error,
            val_error=val.error,
            test_metrics=test.metrics,
            val_metrics=val.metrics,
            calibration=test.calibration,
            **own,
        )


class EpochRecord(_Checked):
    epoch: int
    loss: float
    kl: float
    val_error: float
    val_nll: float
    units: dict[str, int]
    seconds: float


class TrainRecord(Measured):
    """train.json."""

    test_error: float
    val_error: float
    epoch_seconds: list[float]
    epochs: list[EpochRecord]
    kept_epoch: int | None = None
    threshold: float | None
    score_name: str | None = None
    input_shape: list[int]
    pixels: bool
    feature_names: list[str] = []
    class_names: list[str]  # or those of labels or outputs
    data_hash: str


class EvalRecord(Measured):
    """eval.json."""

    test_error: float
    val_error: float
    nll: float
    ece: float
    samples: int = 0
    unfamiliar: Novelty | None = None


class StageRecord(_Checked):
    """The model after one step of compression."""

    name: str
    bytes: int
    estimate: bool  # if not, `bytes` is the length of a real file
    macs: int | None = None
    val_error: float | None = None
    test_error: float | None = None
    units: list[int] = []
    bits: list[int] = []


class LayerRecord(_Checked):
    """One weight tensor in the file. What takes a graph to know is None for weights only."""

    name: str
    shape: list[int]
    dense_shape: list[int] | None = None
    units: int | None = None
    dense_units: int | None = None
    nonzero: int
    bits: int
    bytes: int
    tile: int = 1  # the side of the squares of inputs that share a weight
    rows: list[int] | None = None  # those of the dense tensor that are left
    columns: list[int] | None = None


class CompressRecord(Measured):
    """compress.json. Its errors and metrics are those of model.bcdl, decoded."""

    bytes: int
    dense_bytes: int
    macs: int | None = None
    dense_macs: int | None = None
    dense_test_metrics: _TaskMetrics | None = None  # of the model that was compressed
    threshold: float | None = None
    step: float | None = None
    chosen: str | None = None  # which of plain, calibrated and tuned it is
    check: Check | None = None
    speed: Speed | None = None  # if groups were removed
    notes: list[str] = []
    estimated_rates: dict[str, float] = {}
    estimated_bits: list[int] = []  # of each layer's floats, in the fast rate
    stages: list[StageRecord] = []
    layers: list[LayerRecord] = []

    @property
    def objective(self) -> float | None:
        """The validation error. Without labels, it is measured against the model's answers."""
        return self.check.file_error if self.check and self.val_error is None else self.val_error


MEASURED: dict[str, type[Measured]] = {
    "train": TrainRecord,
    "eval": EvalRecord,
    "compress": CompressRecord,
}

"""Reading the jobs under a folder. Only data is read: nothing that a config names is imported."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import yaml

from bcdl.errors import require
from bcdl.report.portable import Portable, paths_in
from bcdl.runs.store.records import CompressRecord, EvalRecord, JobRecord, Measured, TrainRecord
from bcdl.runs.store.replacing import final_place, is_draft, settle_below

Json = dict[str, Any]
# What reading raises when a file is missing, cut short or holds something else.
DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError)

_STAGES = {"run": ("train", "eval", "compress")}  # any other command is its own one stage
_RESULTS: dict[str, type[Measured]] = {
    "train": TrainRecord,
    "eval": EvalRecord,
    "compress": CompressRecord,
}
_WAITING = "It replaces earlier results once the rest has finished. Resume it to get there."
_Result = TypeVar("_Result", bound=Measured, covariant=True)


@dataclass(frozen=True, eq=False)
class Stage(Generic[_Result]):
    """One job's training, evaluation or compression."""

    kind: str
    folder: Path
    record: JobRecord
    config: Json
    result: _Result

    @property
    def started(self) -> str:
        return self.record.started

    @property
    def has_run(self) -> bool:
        """Whether its model came from a trained run, and not from a file."""
        return bool(self.record.run) or self.record.command in ("train", "run")


class Absent(NamedTuple):
    """A job whose numbers are not in the table."""

    folder: Path
    status: str
    reason: str
    words: tuple[str, ...] = ()  # its command line


def read_jobs(runs: Path) -> tuple[list[Stage[Any]], list[Absent]]:
    """The stages of finished jobs, with the training that each came from, wherever that lies."""
    stages: list[Stage[Any]] = []
    absent = []
    settle_below(runs)
    # A job that shares another's folder keeps its record in compress.job.json or eval.job.json.
    for path in sorted([*runs.rglob("job.json"), *runs.rglob("*.job.json")]):
        if path.name.startswith("."):
            continue
        try:
            record = JobRecord.read(path)
            replaces = any(map(is_draft, path.relative_to(runs).parents))
            if record.status not in ("finished", "worse") or (replaces and record.error):
                absent.append(_unfinished(path.parent, record))
            elif replaces:
                absent.append(Absent(path.parent, "waiting", _WAITING))
            else:
                stages += [_read_stage(path, kind) for kind in _own_stages(path, record)]
        except DAMAGE as error:
            absent.append(Absent(path.parent, "unreadable", describe(error)))
    known = {stage.folder for stage in stages if stage.kind == "train"}
    for folder in sorted({origin(stage) for stage in stages if stage.record.run} - known):
        try:
            stages.append(_read_stage(folder / "job.json", "train"))
        except DAMAGE as error:
            absent.append(Absent(folder, "unreadable", f"Other jobs used it. {describe(error)}"))
    made = {(stage.kind, stage.folder): stage.record.replaced or stage.started for stage in stages}
    outdated = [s for s in stages if (key := _source(s)) in made and made[key] > s.started]
    reason = "The model that it read has been overwritten since."
    absent += [Absent(stage.folder, "outdated", reason) for stage in outdated]
    return _portable([stage for stage in stages if stage not in outdated], absent, runs)


def _portable(
    stages: list[Stage[Any]], absent: list[Absent], runs: Path
) -> tuple[list[Stage[Any]], list[Absent]]:
    typed = [word.partition("=")[2].strip("'") for job in absent for word in job.words]
    cut = Portable(paths_in([str(runs), typed, [stage.config for stage in stages]]))
    for stage in stages:
        stage.record.overrides = [*map(cut.override, stage.record.overrides)]
        if stage.kind == "compress":
            stage.result.notes = [*map(cut.text, stage.result.notes)]
    left_out = []
    for folder, status, reason, words in absent:
        line = " ".join(map(cut.override, words))
        left_out.append(Absent(folder, status, f"{line}\n{cut.text(reason)}".strip()))
    return [replace(stage, config=cut.values(stage.config)) for stage in stages], left_out


def origin(stage: Stage[Any]) -> Path:
    """The folder in which the stage's model was trained."""
    run = stage.record.run
    return (final_place(stage.folder) / run).resolve() if run else stage.folder


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"Cannot read {Path(error.filename).name}: {error.strerror}."
    return f"A file lacks the entry {error}." if isinstance(error, KeyError) else str(error)


def relative(folder: Path, runs: Path) -> str:
    """With ./ in front, so that no spreadsheet takes it for a number, a date or a formula. Of a
    folder that lies further away than beside `runs`, only the name."""
    if not (folder.is_relative_to(runs) or folder.parent in runs.parents):
        return f".../{folder.name}"
    return "./" + Path(os.path.relpath(folder, runs)).as_posix()


def _source(stage: Stage[Any]) -> tuple[str, Path] | None:
    """The kind and folder of the stage that made what this one read."""
    if stage.record.run:
        return "train", origin(stage)
    file = Path(str(stage.config.get("file"))).resolve()
    return ("compress", file.parent) if file.name in ("model.bcdl", "plain.bcdl") else None


def _own_stages(path: Path, record: JobRecord) -> list[str]:
    """Without those that a later job in the same folder has overwritten."""
    kinds = _STAGES.get(record.command, (record.command,))
    return [k for k in kinds if k == record.command or not path.with_name(f"{k}.job.json").exists()]


def _unfinished(folder: Path, record: JobRecord) -> Absent:
    words = ("bcdl", record.command, *record.overrides)
    return Absent(folder, record.status, record.error or "It has not finished.", words)


def _read_stage(record_path: Path, kind: str) -> Stage[Any]:
    folder, record = record_path.parent, JobRecord.read(record_path)
    config_path = folder / record_path.name.replace("job.json", "config.yaml")
    config = yaml.safe_load(config_path.read_bytes())
    require(isinstance(config, dict), f"{config_path.name} holds no keys.")
    result = _RESULTS[kind].read(folder / f"{kind}.json")
    return Stage(kind, folder.resolve(), record, config, result)

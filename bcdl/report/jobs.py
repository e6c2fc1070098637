"""Reading the jobs under a folder. Only data is read: nothing that a config names is imported."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import yaml

from bcdl.errors import require
from bcdl.report.portable import Portable
from bcdl.runs.config.schema import flatten
from bcdl.runs.store.records import MEASURED, JobRecord, Measured
from bcdl.runs.store.replacing import final_place, is_draft, settle_below

Json = dict[str, Any]
# What reading raises when a file is missing, cut short or holds something else.
DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError)

_STAGES = {"run": ("train", "eval", "compress")}  # any other command is its own one stage
_WAITING = "It replaces earlier results once the rest has finished. Resume it to get there."
_Result = TypeVar("_Result", bound=Measured, covariant=True)


@dataclass(frozen=True, eq=False)
class Stage(Generic[_Result]):
    """One job's training, evaluation or compression."""

    kind: str
    folder: Path
    record: JobRecord
    config: dict[str, str]  # each value as text, under the dotted key that a user types
    result: _Result

    @property
    def sections(self) -> set[str]:
        return {key.partition(".")[0] for key in self.config}

    def keys(self, *sections: str) -> dict[str, str]:
        """Those that are set, of these parts of the config."""
        inside = (key for key in self.config if key.partition(".")[0] in sections)
        return {key: self.config[key] for key in inside if self.config[key] not in ("null", "{}")}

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
                words = ("bcdl", record.command, *record.overrides)
                reason = record.error or "It has not finished."
                absent.append(Absent(path.parent, record.status, reason, words))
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
    cut = Portable([str(runs), *typed, *(v for stage in stages for v in stage.config.values())])
    for stage in stages:
        stage.config.update({key: cut.short.get(v, v) for key, v in stage.config.items()})
        stage.record.overrides = [*map(cut.override, stage.record.overrides)]
        if stage.kind == "compress":
            stage.result.notes = [*map(cut.text, stage.result.notes)]
    left_out = []
    for folder, status, reason, words in absent:
        line = " ".join(map(cut.override, words))
        left_out.append(Absent(folder, status, f"{line}\n{cut.text(reason)}".strip()))
    return stages, left_out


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


def _read_stage(record_path: Path, kind: str) -> Stage[Any]:
    folder, record = record_path.parent, JobRecord.read(record_path)
    config_path = folder / record_path.name.replace("job.json", "config.yaml")
    config = yaml.safe_load(config_path.read_bytes())
    require(isinstance(config, dict), f"{config_path.name} holds no keys.")
    result = MEASURED[kind].read(folder / f"{kind}.json")
    flat = {key: _text(value) for key, value in flatten(config).items()}
    return Stage(kind, folder.resolve(), record, flat, result)


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)

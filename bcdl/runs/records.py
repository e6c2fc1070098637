"""What a job's folder says about it, and finding trained runs by that."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from bcdl.errors import BcdlError, require
from bcdl.runs.folders import OUTPUTS
from bcdl.runs.terminal import command_line, shown
from bcdl.storage import write_atomically

VERSION = 1


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


@dataclass
class Record:
    """The content of job.json."""

    command: str
    status: Literal["running", "finished", "failed", "interrupted"] = "running"
    error: str | None = None
    overrides: list[str] = field(default_factory=list)
    choices: dict[str, str | None] = field(default_factory=dict)
    config_dir: str | None = None
    run: str | None = None  # the trained run that this job reads, relative to the job's folder
    seed: int | None = None
    threads: int | None = None
    device: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    data_hash: str | None = None
    started: str = field(default_factory=now)
    ended: str | None = None
    seconds: float = 0.0
    objective: float | None = None  # validation error, in percent
    version: int = VERSION

    @classmethod
    def read(cls, path: Path) -> "Record":
        try:
            return cls(**read_json(path))
        except TypeError as error:
            raise BcdlError(f"{shown(path)} is not the record of a bcdl job.") from error

    def write(self, path: Path) -> None:
        write_json(path, asdict(self))


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"version": VERSION, **content}, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        newer = content["version"] > VERSION
    except (ValueError, TypeError, KeyError) as error:
        raise BcdlError(f"{shown(path)} is damaged. Restore it, or run the job again.") from error
    require(not newer, f"{shown(path)} comes from a newer bcdl. Upgrade to read it.")
    return content


def trained_run(path: str | Path, key: str) -> Path:
    """The folder that `key` names, once it is known to hold a finished training."""
    folder = Path(path).resolve()
    named = f"{key}={shown(folder)}"
    require(folder.is_dir(), f"{named} is no folder. Give the one that `bcdl train` printed.")
    if all((folder / name).exists() for name in ("config.yaml", "checkpoint.pt", "train.json")):
        return folder
    if (folder / "job.json").exists():
        record = Record.read(folder / "job.json")
        if record.run:
            source = shown((folder / record.run).resolve())
            raise BcdlError(f"{named} holds a {record.command} job. Its trained run is {source}.")
        require(
            record.status == "finished" or record.command == "eval",
            f"{named} has not finished training. "
            f"To finish it: {command_line(record.command, resume=folder)}",
        )
    require(
        not (folder / "sweep.json").exists(),
        f"{named} holds a sweep. Name one of its jobs, such as {shown(folder / '0')}.",
    )
    raise BcdlError(
        f"{named} holds no trained run: that takes config.yaml, checkpoint.pt and train.json."
    )


def newest_run() -> Path:
    """The trained run under ./outputs that finished last."""
    finished = []
    for path in OUTPUTS.rglob("train.json"):
        with suppress(BcdlError, OSError):  # a teacher has no record, and a damaged run no claim
            record = Record.read(path.with_name("job.json"))
            if record.status == "finished":
                finished.append((record.ended or record.started, trained_run(path.parent, "run")))
    require(
        finished, "There is no finished run under ./outputs. Run `bcdl train`, or give run=DIR."
    )
    return max(finished)[1]

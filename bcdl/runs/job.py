"""One job in its folder: claiming the folder, and keeping the record true.

The record is written before torch is even imported, so that a job killed at any later moment can
be resumed. Results are written last, each atomically.
"""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from bcdl.errors import BcdlError, require
from bcdl.runs.configs import as_yaml, read_config
from bcdl.runs.folders import RESULTS, existing, refuse_to_delete_input, refuse_to_overwrite
from bcdl.runs.records import Record, newest_run, trained_run
from bcdl.runs.request import Request, key_of
from bcdl.runs.schema import KEYS, Config
from bcdl.runs.terminal import command_line, shown
from bcdl.storage import write_atomically

_PLACEMENT = ("out", "overwrite", "resume")  # where a job runs is no part of its config
_GUESTS = ("compress", "eval")  # these may share the folder of another job


@dataclass
class Job:
    folder: Path
    config: Config
    record: Record
    prefix: str = ""  # of a guest's record and config, as in compress.job.json
    resumed: bool = False
    replaces: list[Path] = field(default_factory=list)  # until `begin`

    @classmethod
    def start(cls, request: Request, folder: Path) -> "Job":
        line = request.line
        record = Record(line.command, overrides=request.overrides, choices=dict(request.choices))
        record.config_dir = line.config_dir
        config = request.config
        if config.file:
            record.choices.update(model=None, net=None)
        elif line.command in _GUESTS:
            config = _with_run(request, record, folder)
        record.seed = config.seed
        job = cls(folder, config, record, _prefix(folder, line.command))
        job.replaces = job._in_the_way()
        if not job.replaces:
            job._claim()
        return job

    @classmethod
    def reopen(cls, command: str, folder: Path) -> "Job":
        prefix = f"{command}." if (folder / f"{command}.job.json").exists() else ""
        require(
            (folder / f"{prefix}job.json").exists(),
            f"resume={shown(folder)} holds no job. Give the folder that the job printed, "
            "or start it again if it never got that far.",
        )
        record = Record.read(folder / f"{prefix}job.json")
        require(
            record.command == command,
            f"{shown(folder)} holds a {record.command} job. "
            f"To continue it: {command_line(record.command, resume=folder)}",
        )
        config = read_config(folder / f"{prefix}config.yaml")
        config.threads = record.threads or config.threads
        if record.run:
            config.run = str((folder / record.run).resolve())
        return cls(folder, config, record, prefix, resumed=True)

    @property
    def has_results(self) -> bool:
        return bool(existing(self.folder, RESULTS[self.record.command]))

    @property
    def continuation(self) -> str:
        return command_line(self.record.command, resume=self.folder)

    def begin(self) -> None:
        """Call when the input has passed its checks. Only now does overwrite=true take effect."""
        if self.replaces:
            for path in self.replaces:
                path.unlink(missing_ok=True)
            self.replaces = []
            self._claim()
        if self.resumed:  # drafts that a kill left behind
            for path in existing(self.folder, (".*.partial", "teacher/.*.partial")):
                path.unlink(missing_ok=True)

    def save(self) -> None:
        if not self.replaces:
            self.record.write(self._file("job.json"))

    def withdraw(self) -> None:
        """Leaves no trace of a job that never produced anything."""
        for name in ("job.json", "config.yaml"):
            self._file(name).unlink(missing_ok=True)

    def _file(self, name: str) -> Path:
        return self.folder / f"{self.prefix}{name}"

    def _config_text(self) -> str:
        described = ("model", "net", "train") if self.record.run else ()
        keys = (*described, *KEYS[self.record.command])
        return as_yaml(self.config, [key for key in keys if key not in _PLACEMENT])

    def _claim(self) -> None:
        write_atomically(self._file("config.yaml"), self._config_text())
        self.save()

    def _in_the_way(self) -> list[Path]:
        command, config = self.record.command, self.config
        # The record comes first, so that it is the first to go and never outlives its results.
        paths = existing(self.folder, (f"{self.prefix}job.json", *RESULTS[command]))
        stored = self._file("config.yaml")
        if stored.exists() and stored.read_bytes() != self._config_text().encode():
            paths.append(stored)
        unfinished = self._file("job.json") in paths and _unfinished(paths[0], command)
        remedy = f"To continue the job that is there: {self.continuation}" if unfinished else ""
        refuse_to_overwrite(paths, config.overwrite, remedy)
        if paths and command not in _GUESTS:  # all else here describes the checkpoint that goes
            records = [
                f"{guest}.{name}" for guest in _GUESTS for name in ("job.json", "config.yaml")
            ]
            paths += existing(self.folder, (*records, *RESULTS["run"]))
        refuse_to_delete_input(paths, config)
        return paths


def _prefix(folder: Path, command: str) -> str:
    if command not in _GUESTS:
        return ""
    if (folder / "job.json").exists():
        return "" if Record.read(folder / "job.json").command == command else f"{command}."
    return f"{command}." if (folder / "train.json").exists() else ""


def _unfinished(path: Path, command: str) -> bool:
    try:
        record = Record.read(path)
    except BcdlError:
        return False
    return record.command == command and record.status in ("running", "interrupted")


def _with_run(request: Request, record: Record, folder: Path) -> Config:
    """The run's own model, net, data and seed, but for what the command line changes."""
    config = request.config
    run = trained_run(config.run, "run") if config.run else newest_run()
    print(f"Run: {shown(run)}{'' if config.run else ' (the newest that finished)'}")
    stored = read_config(run / "config.yaml")
    record.run = os.path.relpath(run, folder) if run.drive == folder.drive else str(run)
    choices = Record.read(run / "job.json").choices if (run / "job.json").exists() else {}

    typed = [key_of(override).split(".") for override in request.overrides]
    changed = [key[1] for key in typed if key[0] == "data" and key[1:]]
    data = stored.data | {key: config.data[key] for key in changed if key in config.data}
    for group in ("model", "net", "data", "experiment"):
        if [group] not in typed:
            record.choices[group] = choices.get(group)
    return replace(
        config,
        run=str(run),
        model=stored.model,
        net=stored.net,
        train=stored.train,
        data=config.data if ["data"] in typed else data,
        seed=config.seed if ["seed"] in typed else stored.seed,
    )

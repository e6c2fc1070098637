"""One job in its folder: its record, and the earlier results that it replaces.

The record is written before torch is even imported, so that a job killed at any later moment can
be resumed. Results are written last, each atomically.
"""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from bcdl.errors import BcdlError, require
from bcdl.runs.config.configs import as_yaml, read_config
from bcdl.runs.config.request import Request, key_of
from bcdl.runs.config.schema import GROUPS, JOBS, KEYS, Config, Group
from bcdl.runs.store.files import data_name, open_model, with_data_of_file
from bcdl.runs.store.folders import (
    OWN_FILES,
    RESULTS,
    SPLITS,
    WORSE,
    existing,
    refuse_to_delete_input,
    refuse_to_overwrite,
)
from bcdl.runs.store.records import CompressRecord, JobRecord, now
from bcdl.runs.store.replacing import drafts, files_in, final_place, new_draft, publish
from bcdl.runs.store.trained import newest_run, trained_run
from bcdl.runs.terminal import command_line, shown
from bcdl.storage import write_atomically

_PLACEMENT = ("out", "overwrite", "resume")  # where a job runs is no part of its config
_GUESTS = ("compress", "eval")  # these may share the folder of another job


@dataclass
class Job:
    folder: Path  # where it writes: `home`, or a draft while earlier results are there
    config: Config
    record: JobRecord
    prefix: str = ""  # of a guest's record and config, as in compress.job.json
    resumed: bool = False
    replacing: bool = False

    @classmethod
    def start(cls, request: Request, folder: Path) -> "Job":
        """A new job in `folder`, which the caller has claimed."""
        line = request.line
        record = JobRecord(
            command=line.command, overrides=request.overrides, choices=request.choices
        )
        record.config_dir = line.config_dir
        config = request.config
        if config.file:
            open_model(config.file)  # what is wrong with the file comes first
            config = with_data_of_file(config)
            record.choices.update(model=None, net=None)
            record.choices["data"] = record.choices["data"] or data_name(config)
        elif (
            line.command == "compress" and "init" in map(key_of, request.overrides) and config.init
        ):
            require(not config.run, "Give run or init, not both.")
            record.choices.update(model=None)
        elif line.command in _GUESTS:
            config = _with_run(request, record, final_place(folder))
        config = _with_rules_of_sources(_with_scaling_of_init(config))
        record.seed = config.seed
        job = cls(folder, config, record, _prefix(folder, line.command))
        if earlier := job._in_the_way(folder):
            refuse_to_overwrite(earlier, config.overwrite, job._other_remedy())
            refuse_to_delete_input(earlier, config)
            job.folder, job.replacing = new_draft(folder, line.command), True
        write_atomically(job.file("config.yaml"), job._config_text())
        job.save()
        return job

    @classmethod
    def reopen(cls, command: str, folder: Path) -> "Job":
        """The last job of this command in `folder`, which the caller has claimed."""
        path = _last_record(folder, command)
        if path is None:
            raise BcdlError(
                f"resume={shown(folder)} holds no job. Give the folder that the job printed, "
                "or start it again if it never got that far."
            )
        record, prefix = JobRecord.read(path), path.name.removesuffix("job.json")
        require(
            record.command == command,
            f"{shown(folder)} holds a {record.command} job. "
            f"To continue it: {command_line(record.command, resume=folder)}",
        )
        guest = command == "run" and path.with_name("compress.job.json").exists()
        require(
            record.status == "finished" or not guest,
            f"A compress job has since written in {shown(folder)}, and resuming would replace "
            f"its results. To compress again: {command_line('compress', run=folder)}",
        )
        config = read_config(path.with_name(f"{prefix}config.yaml"))
        config.threads = record.threads or config.threads
        if record.run:
            config.run = str((final_place(folder) / record.run).resolve())
        job = cls(
            path.parent, config, record, prefix, resumed=True, replacing=path.parent != folder
        )
        if job.replacing or record.status != "finished":
            for torn in existing(job.folder, (".*.partial", "teacher/.*.partial")):
                torn.unlink(missing_ok=True)
        return job

    @property
    def home(self) -> Path:
        """Where the results end up, and so the folder to name in messages."""
        return final_place(self.folder)

    @property
    def has_results(self) -> bool:
        return bool(existing(self.folder, RESULTS[self.record.command]))

    @property
    def continuation(self) -> str:
        return command_line(self.record.command, resume=self.home)

    def save(self) -> None:
        self.record.write(self.file("job.json"))

    def accept_worse(self) -> None:
        """Finishes a job whose file was refused, with that very file."""
        write_atomically(self.file("config.yaml"), self._config_text())
        with suppress(FileNotFoundError):  # it may have been cut off after this
            (self.folder / WORSE).replace(self.folder / "model.bcdl")
        require((self.folder / "model.bcdl").exists(), f"{shown(self.folder / WORSE)} is gone.")
        self.record.status, self.record.error = "finished", None
        self.record.objective = CompressRecord.read(self.folder / "compress.json").val_error
        self.save()
        self.publish()
        print(f"Accepted {shown(self.home / 'model.bcdl')}, though it is worse than its model.")

    def publish(self) -> None:
        """Lets a finished job take the place of what it was to overwrite."""
        if self.replacing:
            self.record.replaced = now()
            self.save()
            publish(self.folder, self._in_the_way(self.folder.parent))
            self.folder, self.replacing = self.folder.parent, False

    def withdraw(self) -> None:
        """Leaves no trace of a job that never produced anything."""
        for name in OWN_FILES:
            self.file(name).unlink(missing_ok=True)
        if self.replacing:
            shutil.rmtree(self.folder)

    def file(self, name: str) -> Path:
        return self.folder / f"{self.prefix}{name}"

    def _config_text(self) -> str:
        described = ("model", "net", "train", "pixels") if self.record.run else ()
        keys = ("version", *described, *KEYS[self.record.command])
        return as_yaml(self.config, [key for key in keys if key not in _PLACEMENT])

    def _in_the_way(self, folder: Path) -> list[Path]:
        """The files in `folder` that this job's would replace or outdate."""
        command = self.record.command
        paths = existing(
            folder, (f"{self.prefix}job.json", f"{self.prefix}{SPLITS}", *RESULTS[command])
        )
        stored = folder / f"{self.prefix}config.yaml"
        if stored.exists() and stored.read_bytes() != self._config_text().encode():
            paths.append(stored)
        paths += files_in(drafts(folder, command))
        if paths and command not in _GUESTS:  # all else here describes the checkpoint that goes
            records = [f"{guest}.{name}" for guest in _GUESTS for name in OWN_FILES]
            paths += existing(folder, (*records, *RESULTS["run"]))
            paths += files_in(draft for job in JOBS for draft in drafts(folder, job))
        return list(dict.fromkeys(paths))

    def _other_remedy(self) -> str:
        path = _last_record(self.folder, self.record.command)
        with suppress(BcdlError):
            there = JobRecord.read(path) if path else None
            stopped = there and there.status in ("running", "interrupted")
            if there and stopped and there.command == self.record.command:
                return f"To continue the job that is there: {self.continuation}"
        return ""


def _last_record(folder: Path, command: str) -> Path | None:
    places = (*reversed(drafts(folder, command)), folder)
    paths = (place / name for place in places for name in (f"{command}.job.json", "job.json"))
    return next((path for path in paths if path.exists()), None)


def _prefix(folder: Path, command: str) -> str:
    if command not in _GUESTS:
        return ""
    if (folder / "job.json").exists():
        return "" if JobRecord.read(folder / "job.json").command == command else f"{command}."
    return f"{command}." if (folder / "train.json").exists() else ""


def _with_run(request: Request, record: JobRecord, folder: Path) -> Config:
    """The run's own groups and seed, but for what the command line changes."""
    config = request.config
    require(
        all(key_of(override).split(".")[0] != "net" for override in request.overrides),
        "A run brings its own net. To compress weights from elsewhere, add init=FILE.",
    )
    run = trained_run(config.run, "run") if config.run else newest_run()
    print(f"Run: {shown(run)}{'' if config.run else ' (the newest that finished)'}")
    stored = read_config(run / "config.yaml")
    record.run = os.path.relpath(run, folder) if run.drive == folder.drive else str(run)
    choices = JobRecord.read(run / "job.json").choices if (run / "job.json").exists() else {}

    typed = [key_of(override).split(".") for override in request.overrides]

    def inherited(group: str, kept: Group, given: Group) -> Group:
        changed = [key[1] for key in typed if key[0] == group and key[1:]]
        return given if [group] in typed else kept | {k: given[k] for k in changed if k in given}

    for group in GROUPS:
        if [group] not in typed:
            record.choices[group] = choices.get(group)
    return replace(
        config,
        run=str(run),
        model=stored.model,
        net=stored.net,
        train=stored.train,
        init=None,
        pixels=config.pixels or stored.pixels,
        task=config.task if ["task"] in typed else stored.task,
        version=stored.version,
        data=inherited("data", stored.data, config.data),
        augment=inherited("augment", stored.augment, config.augment),
        seed=config.seed if ["seed"] in typed else stored.seed,
    )


def _with_rules_of_sources(config: Config) -> Config:
    """A net from an older run goes on with the features and splits that it was trained with."""
    for source in filter(None, (config.init, config.teacher.run)):
        stored = Path(source, "config.yaml")
        data = read_config(stored).data if stored.is_file() else {}
        if data.get("legacy") and data["_target_"] == config.data.get("_target_"):
            return replace(config, data=config.data | {"legacy": True})
    return config


def _with_scaling_of_init(config: Config) -> Config:
    """Trained weights have learned their inputs' scaling. The config says so from the start, as
    it must rebuild the net without them."""
    if not config.init:
        return config
    source = Path(config.init, "config.yaml")
    stored = read_config(source) if source.is_file() else Config()
    config = replace(config, pixels=config.pixels or stored.pixels)
    if config.data.get("standardise", False) is not None:
        return config
    standardise = stored.data.get("standardise", False)
    return replace(config, data=config.data | {"standardise": standardise})

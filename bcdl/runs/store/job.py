"""One job in its folder: its record, and the earlier results that it replaces.

The record is written before torch is even imported, so that a job killed at any later moment can
be resumed. Results are written last, each atomically.
"""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bcdl.errors import BcdlError, require
from bcdl.runs.config.configs import as_yaml, read_config
from bcdl.runs.config.schema import JOBS, KEYS, Config
from bcdl.runs.store.folders import OWN_FILES, RESULTS, SPLITS, WORSE, check_room, existing
from bcdl.runs.store.records import CompressRecord, JobRecord, now
from bcdl.runs.store.replacing import drafts, files_in, final_place, is_draft, new_draft, publish
from bcdl.runs.store.sources import inherited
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

    @classmethod
    def start(cls, config: Config, record: JobRecord, folder: Path) -> "Job":
        """A new job in `folder`, which the caller has claimed."""
        config = inherited(config, record, final_place(folder))
        record.seed = config.seed
        job = cls(folder, config, record, _prefix(folder, record.command))
        if earlier := job._in_the_way(folder):
            check_room(earlier, config, f"If that job was stopped: {job.continuation}")
            job.folder = new_draft(folder, record.command)
        write_atomically(job.file("config.yaml"), job._config_text())
        job.save()
        return job

    @classmethod
    def reopen(cls, command: str, folder: Path) -> "Job":
        """The last job of this command in `folder`, which the caller has claimed."""
        places = (*reversed(drafts(folder, command)), folder)
        paths = (place / name for place in places for name in (f"{command}.job.json", "job.json"))
        if not (path := next(filter(Path.exists, paths), None)):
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
        job = cls(path.parent, config, record, prefix, resumed=True)
        if job.replacing or record.status != "finished":
            for torn in existing(job.folder, (".*.partial", "teacher/.*.partial")):
                torn.unlink(missing_ok=True)
        return job

    @property
    def home(self) -> Path:
        """Where the results end up, and so the folder to name in messages."""
        return final_place(self.folder)

    @property
    def replacing(self) -> bool:
        return is_draft(self.folder)

    @property
    def has_results(self) -> bool:
        return bool(existing(self.folder, RESULTS[self.record.command]))

    @property
    def continuation(self) -> str:
        return command_line(self.record.command, resume=self.home)

    def save(self) -> None:
        self.record.write(self.file("job.json"))

    def require_same_data(self, fingerprint: str) -> None:
        require(
            self.record.data_hash in (None, fingerprint),
            "The data has changed since this job began, so it cannot go on. "
            "Put the old data back, or start a new job.",
        )

    def accept_worse(self) -> None:
        """Finishes a job whose file was refused, with that very file."""
        write_atomically(self.file("config.yaml"), self._config_text())
        with suppress(FileNotFoundError):  # it may have been cut off after this
            (self.folder / WORSE).replace(self.folder / "model.bcdl")
        require((self.folder / "model.bcdl").exists(), f"{shown(self.folder / WORSE)} is gone.")
        self.record.status, self.record.error = "finished", None
        self.record.objective = CompressRecord.read(self.folder / "compress.json").objective
        self.save()
        self.publish()
        print(f"Accepted {shown(self.home / 'model.bcdl')}, though it is worse than its model.")

    def publish(self) -> None:
        """Lets a finished job take the place of what it was to overwrite."""
        if self.replacing:
            self.record.replaced = now()
            self.save()
            publish(self.folder, self._in_the_way(self.folder.parent))
            self.folder = self.folder.parent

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


def _prefix(folder: Path, command: str) -> str:
    if command not in _GUESTS:
        return ""
    if (folder / "job.json").exists():
        return "" if JobRecord.read(folder / "job.json").command == command else f"{command}."
    return f"{command}." if (folder / "train.json").exists() else ""

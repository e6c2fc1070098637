"""A sweep's folder: sweep.json, and a numbered folder for each job."""

from contextlib import suppress
from pathlib import Path

from bcdl.runs.config.line import Line
from bcdl.runs.config.schema import JOBS, Config
from bcdl.runs.store.folders import OWN_FILES, RESULTS, check_room, existing
from bcdl.runs.store.records import (
    MEASURED,
    CompressRecord,
    JobRecord,
    now,
)
from bcdl.runs.store.replacing import claimed, drafts, files_in, is_draft, publish
from bcdl.runs.terminal import command_line, percent, print_table, printable_lines

_SWEEP_FILES = ("sweep.json", "multirun.yaml")
_JOB_FILES = (*(f"*{name}" for name in OWN_FILES), "log.txt")


def last_sweep(folder: Path) -> Path | None:
    """Where the sweep to resume lies: in `folder`, or in a draft there."""
    places = (*reversed(drafts(folder, "sweep")), folder)
    return next((place for place in places if (place / "sweep.json").exists()), None)


def would_replace(line: Line, folder: Path, configs: list[Config]) -> bool:
    """Whether a sweep in `folder` would replace anything. If it may not, it is refused."""
    refuse_live_jobs(folder)
    earlier = _results(folder)
    remedy = f"To continue a sweep: {command_line(line.command, resume=folder)}"
    for config in configs:
        check_room(earlier, config, remedy)
    return bool(earlier)


def replace_earlier(draft: Path) -> None:
    """All jobs at once, so that a folder never holds a mixture of two sweeps."""
    refuse_live_jobs(draft.parent)
    for number, record in _records(draft).items():
        record.replaced = now()
        record.write(draft / number / "job.json")
    publish(draft, _results(draft.parent))


def withdraw_if_fruitless(line: Line, folder: Path) -> None:
    failed = all(record.status == "failed" for record in _records(folder).values())
    if not failed or _files(folder, (".submitit/*",), RESULTS[line.command]):
        return
    for path in _files(folder, _SWEEP_FILES, _JOB_FILES):
        path.unlink()
    for empty in (*_job_folders(folder), folder / ".submitit", *[folder] * is_draft(folder)):
        with suppress(OSError):
            empty.rmdir()


def print_jobs(folder: Path) -> list[JobRecord]:
    records = _records(folder)
    shared = [set(record.overrides) for record in records.values()]
    rows = [
        [
            number,
            " ".join(o for o in record.overrides if not all(o in each for each in shared)),
            record.status if record.status != "running" else "unfinished",
            *_outcome(folder / number, record),
            f"{record.seconds:.0f}",
        ]
        for number, record in records.items()
    ]
    print()
    header = ["job", "overrides", "status", "val error", "test error", "bytes", "seconds"]
    print_table(header, rows, left=3)
    for number, record in records.items():
        if record.error:
            print(f"Job {number}: {printable_lines(record.error)}")
    return list(records.values())


def _job_folders(folder: Path) -> list[Path]:
    numbered = (path for path in folder.iterdir() if path.name.isdecimal() and path.is_dir())
    return sorted(numbered, key=lambda path: int(path.name))


def _files(folder: Path, own: tuple[str, ...], of_jobs: tuple[str, ...]) -> list[Path]:
    in_jobs = [path for job in _job_folders(folder) for path in existing(job, of_jobs)]
    return existing(folder, own) + in_jobs


def _records(folder: Path) -> dict[str, JobRecord]:
    return {path.parent.name: JobRecord.read(path) for path in _files(folder, (), ("job.json",))}


def _results(folder: Path) -> list[Path]:
    """What another sweep in `folder` would replace."""
    unfinished = drafts(folder, "sweep")
    unfinished += [d for job in _job_folders(folder) for name in JOBS for d in drafts(job, name)]
    return _files(folder, _SWEEP_FILES, (*_JOB_FILES, *RESULTS["run"])) + files_in(unfinished)


def refuse_live_jobs(folder: Path) -> None:
    """Jobs outlive their sweep on a cluster, and one can be resumed by itself."""
    for sweep in (folder, *drafts(folder, "sweep")):
        for job in _job_folders(sweep):
            with claimed(job):
                pass


def _outcome(folder: Path, record: JobRecord) -> list[str]:
    if record.status not in ("finished", "worse"):
        return ["", "", ""]
    kind = "compress" if record.command == "run" else record.command
    result = MEASURED[kind].read(folder / f"{kind}.json")
    size = f"{result.bytes:,}" if isinstance(result, CompressRecord) else ""
    return [percent(record.objective or result.val_error), percent(result.test_error), size]

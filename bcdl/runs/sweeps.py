"""A sweep's folder: sweep.json, and a numbered folder for each job."""

from contextlib import suppress
from pathlib import Path

from bcdl.runs.folders import RESULTS, existing
from bcdl.runs.records import Record, read_json
from bcdl.runs.request import Line
from bcdl.runs.terminal import percent, print_table

OWN_FILES = ("sweep.json", "multirun.yaml")
JOB_FILES = ("*job.json", "*config.yaml", "log.txt")


def _job_folders(folder: Path) -> list[Path]:
    numbered = (path for path in folder.iterdir() if path.name.isdecimal() and path.is_dir())
    return sorted(numbered, key=lambda path: int(path.name))


def files(folder: Path, own: tuple[str, ...], of_jobs: tuple[str, ...]) -> list[Path]:
    in_jobs = [path for job in _job_folders(folder) for path in existing(job, of_jobs)]
    return existing(folder, own) + in_jobs


def _records(folder: Path) -> dict[str, Record]:
    return {path.parent.name: Record.read(path) for path in files(folder, (), ("job.json",))}


def came_to_nothing(line: Line, folder: Path) -> bool:
    failed = all(record.status == "failed" for record in _records(folder).values())
    return failed and not files(folder, (".submitit/*",), RESULTS[line.command])


def withdraw(folder: Path) -> None:
    for path in files(folder, OWN_FILES, JOB_FILES):
        path.unlink()
    for empty in (*_job_folders(folder), folder / ".submitit"):
        with suppress(OSError):
            empty.rmdir()


def print_jobs(folder: Path) -> list[Record]:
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
            print(f"Job {number}: {record.error}")
    return list(records.values())


def _outcome(folder: Path, record: Record) -> list[str]:
    if record.status != "finished":
        return ["", "", ""]
    result = read_json(folder / f"{record.command.replace('run', 'compress')}.json")
    size = f"{result['bytes']:,}" if "bytes" in result else ""
    return [percent(result["val_error"]), percent(result["test_error"]), size]

"""Finding a trained run: the one that a key names, or the newest."""

from contextlib import suppress
from pathlib import Path

from bcdl.errors import BcdlError, require
from bcdl.runs.store.folders import OUTPUTS
from bcdl.runs.store.records import JobRecord
from bcdl.runs.store.replacing import final_place, settle, settle_below
from bcdl.runs.terminal import command_line, shown


def trained_run(path: str | Path, key: str) -> Path:
    """The folder that `key` names, once it is known to hold a finished training."""
    folder = Path(path).resolve()
    named = f"{key}={shown(folder)}"
    require(folder.is_dir(), f"{named} is no folder. Give the one that `bcdl train` printed.")
    settle(folder)
    if all((folder / name).exists() for name in ("config.yaml", "checkpoint.pt", "train.json")):
        return folder
    if (folder / "job.json").exists():
        record = JobRecord.read(folder / "job.json")
        if record.run:
            source = shown((final_place(folder) / record.run).resolve())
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
    settle_below(OUTPUTS)
    for path in OUTPUTS.rglob("train.json"):
        with suppress(BcdlError, OSError):  # a teacher has no record, and a damaged run no claim
            record = JobRecord.read(path.with_name("job.json"))
            if record.status in ("finished", "worse") and final_place(path) == path:
                finished.append((record.ended or record.started, trained_run(path.parent, "run")))
    require(
        finished, "There is no finished run under ./outputs. Run `bcdl train`, or give run=DIR."
    )
    return max(finished)[1]

"""Starting what a command line asks for: a job, a sweep, or the rest of either."""

from dataclasses import replace
from pathlib import Path

from bcdl.cli import compose, sweep
from bcdl.cli.arguments import for_hydra
from bcdl.errors import require
from bcdl.runs.commands.execute import execute
from bcdl.runs.config.line import Line, key_of
from bcdl.runs.store import sweeps
from bcdl.runs.store.folders import WORSE, output_folder
from bcdl.runs.store.job import Job
from bcdl.runs.store.replacing import claimed, is_draft, settle
from bcdl.runs.terminal import command_line, shown

_CHANGEABLE = ("device", "threads", "allow_worse")  # in a job that resumes


def main(line: Line) -> None:
    if resume := line.value("resume"):
        folder = line.path(resume).resolve()
        folder = folder.parent if is_draft(folder) else folder
        settle(folder)
        with claimed(folder):
            if last := sweeps.last_sweep(folder):
                sweep.resume(line, last)
            else:
                _resume(line, folder)
    elif line.multirun:
        sweep.start(line)
    else:
        config, record = compose.request(line)
        require(not config.resume, "Give resume=DIR on the command line, not in YAML.")
        with output_folder(config.out, line.command) as folder, claimed(folder):
            _attend(Job.start(config, record, folder))


def _resume(line: Line, folder: Path) -> None:
    job = Job.reopen(line.command, folder)
    earlier = [override.lstrip("+") for override in job.record.overrides]
    movable = [o for o in line.overrides if key_of(o) in _CHANGEABLE]
    for override in line.overrides:
        repeated = for_hydra(line, override).lstrip("+") in earlier
        require(
            repeated or override in movable or key_of(override) == "resume",
            f"A resumed job keeps its own config, so leave out {override}. "
            "To train on with other settings, use init=DIR.",
        )
    moved = compose.config(replace(line, overrides=movable))
    for key in map(key_of, movable):
        setattr(job.config, key, getattr(moved, key))
    _attend(job)


def _attend(job: Job) -> None:
    """Runs a single job, and says how to go on if it ends early."""
    try:
        execute(job)
    except KeyboardInterrupt as stop:
        stop.add_note(f"To continue: {job.continuation}")
        raise
    except Exception as error:
        if job.record.status == "worse":
            error.add_note(f"The file is kept as {shown(job.folder / WORSE)}.")
            error.add_note(f"To accept it as it is: {job.continuation} allow_worse=true")
        if job.replacing and job.record.status != "finished":
            error.add_note(f"The earlier results in {shown(job.home)} are unchanged.")
        if not (job.resumed or job.has_results or job.record.status == "finished"):
            job.withdraw()
        elif isinstance(error.__cause__ or error, OSError):
            error.add_note(f"Once that is mended: {job.continuation}")
        elif job.record.command == "run" and (job.folder / "train.json").exists():
            error.add_note(f"The trained net is kept: {command_line('compress', run=job.folder)}")
        raise

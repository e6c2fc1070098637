"""Starting what a command line asks for: a job, a sweep, or the rest of either."""

from dataclasses import replace
from pathlib import Path

from bcdl.cli import compose, sweep
from bcdl.cli.arguments import for_hydra
from bcdl.errors import BcdlError, require
from bcdl.runs.commands.execute import execute, led
from bcdl.runs.config.request import Line, key_of
from bcdl.runs.store import sweeps
from bcdl.runs.store.folders import WORSE, output_folder
from bcdl.runs.store.job import Job
from bcdl.runs.store.replacing import claimed, is_draft, settle
from bcdl.runs.terminal import command_line, shown

_CHANGEABLE = ("device", "threads", "allow_worse")  # in a job that resumes


def launch(line: Line) -> None:
    led(lambda: lead(line))


def lead(line: Line) -> None:
    """What rank 0 does, or the only process."""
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
        request = compose.request(line)
        require(not request.config.resume, "Give resume=DIR on the command line, not in YAML.")
        with output_folder(request.config.out, line.command) as folder, claimed(folder):
            _attend(Job.start(request, folder))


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
    if job.record.status == "finished":
        job.publish()  # in case it was killed between the two
        print(f"{shown(folder)} has already finished.")
        return
    moved = compose.request(replace(line, overrides=movable)).config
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
        if job.record.status == "finished":  # and its files could not all be put in place
            error.add_note(f"Once that is mended: {job.continuation}")
            raise
        if job.replacing:
            error.add_note(f"The earlier results in {shown(job.home)} are unchanged.")
        if job.record.status == "worse":
            error.add_note(f"The file is kept as {shown(job.folder / WORSE)}.")
            error.add_note(f"To accept it as it is: {job.continuation} allow_worse=true")
        if not (job.resumed or job.has_results):
            job.withdraw()
        elif job.record.command == "run" and (job.folder / "train.json").exists():
            error.add_note(f"The trained net is kept: {command_line('compress', run=job.folder)}")
        elif isinstance(error, BcdlError) and job.record.status != "worse":
            error.add_note(f"What was done so far is kept in {shown(job.folder)}.")
            if isinstance(error.__cause__, OSError):
                error.add_note(f"Once that is mended: {job.continuation}")
        raise

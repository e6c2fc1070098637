"""Running a job: torch's global state around it, and its status after."""

import os
import platform
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import TypeVar

from bcdl import __version__
from bcdl.errors import BcdlError, WorseError, require
from bcdl.model import load
from bcdl.runs.config.configs import edited_sources, source_hashes
from bcdl.runs.store.folders import WORSE
from bcdl.runs.store.job import Job
from bcdl.runs.store.records import now
from bcdl.runs.terminal import describe, shown

Result = TypeVar("Result")


def led(work: Callable[[], Result]) -> Result | None:
    """Under torchrun or Slurm, rank 0 does `work`, and the others help with its training."""
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return work()
    from bcdl.training import team, trainer

    with team.joined() as rank:
        if rank:
            trainer.assist()
            return None
        try:
            return work()
        finally:
            with suppress(BcdlError):  # they may have been stopped first
                team.send(None)


def execute(job: Job) -> float | None:
    """Runs the job to its end, and returns its validation error."""
    record = job.record
    if record.status == "finished":
        job.publish()  # in case it was killed between the two
        print(f"{shown(job.home)} has already finished.")
        return record.objective
    if record.status == "worse":  # another try would end in the same file
        if not job.config.allow_worse:
            raise WorseError(str(record.error), load(job.folder / WORSE))
        job.accept_worse()
        return record.objective
    record.status, record.error = "running", None
    if edited := edited_sources(record.source_hashes, job.config):
        print(f"Note: the file of {edited} has changed since this job began. It runs as it is now.")
    record.source_hashes = source_hashes(job.config)
    start = time.perf_counter()
    try:
        with _torch_for(job):
            job.save()
            objective = import_module(f"bcdl.runs.commands.{record.command}").main(job)
        record.status, record.objective = "finished", objective
    except KeyboardInterrupt:
        record.status = "interrupted"
        raise
    except Exception as error:
        record.status = "worse" if isinstance(error, WorseError) else "failed"
        record.error = describe(error)
        raise
    finally:
        record.ended = now()
        record.seconds += time.perf_counter() - start
        # On a full disk the record fails too, and must not hide the first error.
        with suppress(*([] if record.status == "finished" else [BcdlError])):
            job.save()
    job.publish()
    return objective


@contextmanager
def _torch_for(job: Job) -> Iterator[None]:
    """Jobs of a sweep share a process, so each leaves torch as it found it."""
    import numpy as np
    import torch

    from bcdl.training import team

    threads, flushing = torch.get_num_threads(), sys.float_info.min / 2 == 0
    # Shrinking variances become denormal, which is very slow. Threads inherit this as they start.
    torch.set_flush_denormal(True)
    try:
        record = job.record
        record.device, record.threads = _device(job.config.device), job.config.threads or threads
        record.versions = {
            "bcdl": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "numpy": np.__version__,
        }
        record.processes = team.size()
        torch.set_num_threads(record.threads)
        # Streams and CUDA graphs belong to the current device, wherever their tensors are.
        with torch.cuda.device(record.device if record.device.startswith("cuda") else -1):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(flushing)


def _device(name: str) -> str:
    import torch

    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "auto":
        fault = _fault_of("cuda") if gpus else None
        if fault:
            print(f"Note: using the CPU, as this build of torch cannot use the GPU. {fault}")
        return "cuda" if gpus and not fault else "cpu"
    present = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{n}" for n in range(gpus))]
    present += ["mps"] if torch.backends.mps.is_available() else []
    require(
        name in present,
        f"device={name} is not available to torch here. "
        f"Use {' or '.join(f'device={device}' for device in present)}.",
    )
    fault = _fault_of(name)
    require(not fault, f"This build of torch cannot use device={name}. {fault}")
    return name


def _fault_of(device: str) -> str | None:
    """torch calls a GPU available even if it has no kernels for it, so one is tried."""
    import torch

    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None

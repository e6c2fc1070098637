"""Kills a job with SIGKILL at random moments, resumes it, and compares the bytes it ends with.

    python scripts/kill_test.py [--kills 20] [--overwrite] [--processes N] [KEY=VALUE ...]

The keys are those of `bcdl run`, and replace the small default job. With --overwrite each job
replaces an earlier one, whose files must all be there after each kill, or else all be replaced.
"""

import argparse
import os
import random
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from bcdl.runs.store.replacing import drafts, settle

Process = subprocess.Popen[bytes]

SMALL_JOB = ["data.limit=1000", "net.hidden=[32,16]", "train.epochs=20", "tune.epochs=10"]
COMPARED = ("model.bcdl", "plain.bcdl", "compress.json", "eval.json")
STAGES = {
    "compress.json": "at the end",
    "tuning.pt": "in tuning",
    "train.json": "after training",
    "checkpoint.pt": "in training",
    "job.json": "before training",
}


def start(keys: list[str], folder: Path, processes: int, resume: bool = False) -> list[Process]:
    """Every rank, with the variables that torchrun would set. Rank 0 comes first."""
    words = [f"resume={folder}"] if resume else [*keys, f"out={folder}"]
    command = [sys.executable, "-m", "bcdl", "run", *words]
    with socket.create_server(("127.0.0.1", 0)) as free:
        address, port = free.getsockname()
    team = {"MASTER_ADDR": address, "MASTER_PORT": str(port), "WORLD_SIZE": str(processes)}
    return [
        subprocess.Popen(
            command, stdout=subprocess.DEVNULL, env={**os.environ, **team, "RANK": str(rank)}
        )
        for rank in range(processes)
    ]


def results(folder: Path) -> list[bytes | None]:
    return [path.read_bytes() if path.exists() else None for path in map(folder.joinpath, COMPARED)]


def stage(folder: Path) -> str:
    return next((name for file, name in STAGES.items() if (folder / file).exists()), "at the start")


def working_folder(folder: Path, earlier: Path | None) -> Path:
    """Where the job that is being killed writes, or would."""
    if earlier and results(folder) == results(earlier):
        return [folder / "none", *drafts(folder)][-1]
    return folder


def until_a_checkpoint(job: Process, folder: Path) -> None:
    def written() -> list[int]:
        with suppress(FileNotFoundError):  # they may be moving into place
            return [path.stat().st_mtime_ns for path in sorted(folder.rglob("*.pt"))]
        return []

    before = written()
    while job.poll() is None and written() == before:
        time.sleep(0.01)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", nargs="*", default=SMALL_JOB)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--overwrite", action="store_true")
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_intermixed_args()
    keys, moments = ["device=cpu", *options.keys], random.Random(options.seed)

    with TemporaryDirectory() as scratch:
        whole = Path(scratch, "whole")
        began = time.monotonic()
        job, *_ = start(keys, whole, options.processes)
        until_a_checkpoint(job, whole)
        startup = time.monotonic() - began
        if job.wait():
            return job.returncode
        work = time.monotonic() - began - startup

        earlier = Path(scratch, "earlier") if options.overwrite else None
        if earlier and start([*keys, "seed=12345"], earlier, 1)[0].wait():
            return 1
        keys += ["overwrite=true"] if earlier else []

        kills = rounds = different = 0
        while kills < options.kills:
            rounds += 1
            folder = Path(scratch, str(rounds))
            if earlier:
                shutil.copytree(earlier, folder)
            while True:
                resume = (working_folder(folder, earlier) / "job.json").exists()
                job, *others = start(keys, folder, options.processes, resume)
                # A small job is mostly imports, so most kills aim at the work that follows them.
                early = moments.random() < 0.2
                if not early:
                    until_a_checkpoint(job, folder)
                delay = moments.uniform(0, startup if early else work / 5)
                try:
                    status = job.wait(delay if kills < options.kills else None)
                    break
                except subprocess.TimeoutExpired:
                    for process in moments.sample([job, *others], options.processes):
                        process.kill()
                        process.wait()
                    kills += 1
                    settle(folder)  # as the next command would
                    print(f"kill {kills}: {stage(working_folder(folder, earlier))}", flush=True)
                    if earlier and results(folder) not in (results(earlier), results(whole)):
                        sys.exit("The earlier results were harmed.")
            same = status == 0 and results(folder) == results(whole)
            different += not same
            print(f"job {rounds}: {'the same bytes' if same else 'DIFFERENT'}", flush=True)
    print(f"{kills} kills in {rounds} jobs, of which {different} ended differently.")
    return int(different > 0)


if __name__ == "__main__":
    sys.exit(main())

"""Sweeps: Hydra's sweeper and launcher run the jobs, each in a numbered folder."""

import math
import os
import sys
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from traceback import format_exc

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig

from bcdl.cli import compose
from bcdl.cli.arguments import quoted
from bcdl.cli.hydra_internals import BasicSweeper, Hydra
from bcdl.errors import BcdlError, printable, require
from bcdl.runs.commands.execute import execute, led
from bcdl.runs.config.line import Line, key_of
from bcdl.runs.config.schema import Config
from bcdl.runs.store import sweeps
from bcdl.runs.store.folders import WORSE, output_folder
from bcdl.runs.store.job import Job
from bcdl.runs.store.records import JobRecord, SweepRecord
from bcdl.runs.store.replacing import claimed, final_place, is_draft, new_draft
from bcdl.runs.store.sources import newest_run
from bcdl.runs.terminal import command_line, describe, has_remedy, printable_lines, shortened, shown

# bcdl keeps its own records and prints its own lines.
_QUIET = ["hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none"]
# submitit ends a job after an hour by default, and has no value for "never".
_PLUGINS_MINUTES, _NO_LIMIT = 60, 10**7


@dataclass
class Task:
    """What a launcher calls for each job, perhaps in another process or on another machine."""

    line: Line
    folder: Path
    threads: int | None  # set where jobs run side by side, and then each prints to its log.txt
    tasks: int = 1  # processes that submitit starts for each job
    allow_worse: bool = False  # was given on resuming
    environment: dict[str, str | None] = field(default_factory=dict)  # None unsets a variable

    def __call__(self, composed: DictConfig) -> float | None:
        """The job's validation error. A failure gives infinity, and stops no other job."""
        for name, value in self.environment.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})
        if self.tasks == 1:
            return self._attend(composed)
        from submitit.helpers import TorchDistributedEnvironment

        TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
        return led(lambda: self._attend(composed))

    def _attend(self, composed: DictConfig) -> float | None:
        number = HydraConfig.get().job.num
        folder = self.folder / str(number)
        typed = compose.typed_overrides(HydraConfig.get())
        if not self.threads:
            print(f"\nJob {number}: {printable(' '.join(typed))}")
        with ExitStack() as stack:
            try:
                if self.threads:
                    log = stack.enter_context((folder / "log.txt").open("a", 1, "utf-8"))
                    stack.enter_context(redirect_stdout(log))
                    stack.enter_context(redirect_stderr(log))
                stack.enter_context(claimed(folder))
                objective = self._run(composed, folder, typed)
            except Exception as error:
                message = f"Error: {describe(error)}" if has_remedy(error) else format_exc()
                print(printable_lines(message), file=sys.stderr)
                if not (folder / "job.json").exists():
                    record = JobRecord(command=self.line.command, status="failed", overrides=typed)
                    record.error = describe(error)
                    with suppress(BcdlError):
                        record.write(folder / "job.json")
                objective = math.inf
        if self.threads:
            print(f"Job {number} {'failed' if objective == math.inf else 'finished'}.", flush=True)
        return objective

    def _run(self, composed: DictConfig, folder: Path, typed: list[str]) -> float | None:
        if all((folder / name).exists() for name in ("job.json", "config.yaml")):
            job = Job.reopen(self.line.command, folder)
            require(job.record.overrides == typed, "The sweeper chose other values last time.")
        else:
            (folder / "job.json").unlink(missing_ok=True)  # of a job that could not start
            config, record = compose.request_from(self.line, composed, HydraConfig.get())
            config.threads = config.threads or self.threads
            job = Job.start(config, record, folder)
        job.config.allow_worse |= self.allow_worse
        return execute(job)


def start(line: Line) -> None:
    if line.command in ("compress", "eval") and not any(map(line.value, ("run", "file", "init"))):
        # Chosen once: a run that finishes meanwhile must not split the sweep.
        line = replace(line, overrides=[*line.overrides, f"run={shortened(newest_run())}"])
    with compose.hydra_for(line) as hydra:
        configs, count = _plan(hydra, line)
        with output_folder(configs[0].out, "sweep") as home, claimed(home):
            replacing = sweeps.would_replace(line, home, configs)
            _fetch(line, configs)
            folder = new_draft(home, "sweep") if replacing else home
            SweepRecord(line=line).write(folder / "sweep.json")
            try:
                _sweep(hydra, line, folder, count)
            except BcdlError:
                sweeps.withdraw_if_fruitless(line, folder)
                raise


def resume(given: Line, folder: Path) -> None:
    """`folder` holds the sweep's record, and lies in one that the caller has claimed."""
    line = SweepRecord.read(folder / "sweep.json").line
    require(
        line.command == given.command,
        f"{shown(final_place(folder))} holds a sweep of {line.command}. "
        f"To continue it: {command_line(line.command, resume=final_place(folder))}",
    )
    for override in given.overrides:
        if key_of(override) not in ("resume", "allow_worse") and override not in line.overrides:
            require(
                key_of(override).startswith("hydra.launcher."),
                f"A resumed sweep keeps its own config, so leave out {override}.",
            )
            line.overrides.append(override)
    sweeps.refuse_live_jobs(folder)
    with compose.hydra_for(line) as hydra:
        configs, count = _plan(hydra, line)
        _fetch(line, configs)
        _sweep(hydra, line, folder, count, str(given.value("allow_worse")).lower() == "true")


def _plan(hydra: Hydra, line: Line) -> tuple[list[Config], int]:
    """The valid configs, and the number of jobs. A mistake that every job shares is refused."""
    overrides = compose.hydra_overrides(line)
    master = compose.compose(hydra, line, overrides, RunMode.MULTIRUN)
    in_yaml = [
        f"{key}={value}" for key, value in (master.hydra.sweeper.get("params") or {}).items()
    ]
    parsed = OverridesParser.create(hydra.config_loader).parse_overrides(in_yaml + overrides)
    if not master.hydra.sweeper._target_.endswith("BasicSweeper"):
        # An adaptive sweeper draws its own values, from a space that may be vast.
        parsed = [override for override in parsed if not override.is_sweep_override()]
    jobs = BasicSweeper.split_arguments(parsed, None)[0]
    configs, mistakes = [], []
    for job in jobs:
        composed = compose.compose(hydra, line, job, RunMode.RUN)
        try:
            configs.append(compose.request_from(line, composed, composed.hydra)[0])
        except BcdlError as error:
            mistakes.append(error)
    if not configs:
        raise mistakes[0]
    return configs, master.hydra.sweeper.get("n_trials") or len(jobs)


def _fetch(line: Line, configs: list[Config]) -> None:
    """Downloads happen here, once: a cluster's nodes may have no network."""
    if line.command in ("train", "run") or line.value("data") or line.value("file"):
        fetching = (config for config in configs if "root" in config.data)
        for config in {(c.data["_target_"], c.data["root"]): c for c in fetching}.values():
            from bcdl.runs.commands.datasets import load_dataset

            load_dataset(config)


def _sweep(hydra: Hydra, line: Line, folder: Path, count: int, allow_worse: bool = False) -> None:
    overrides = [*_QUIET, *compose.hydra_overrides(line)]
    overrides.append(f"hydra.sweep.dir={quoted(str(folder))}")
    master = compose.compose(hydra, line, overrides, RunMode.MULTIRUN)
    launcher = master.hydra.launcher
    tasks = launcher.get("nodes", 1) * launcher.get("tasks_per_node", 1)
    task = Task(line, folder, _threads(launcher, count * tasks), tasks, allow_worse)
    local = launcher._target_.endswith("LocalLauncher")
    if local and launcher.timeout_min == _PLUGINS_MINUTES:
        overrides.insert(0, f"hydra.launcher.timeout_min={_NO_LIMIT}")  # a typed one comes later
    if local and launcher.gpus_per_node is None:
        # submitit hides every GPU from a local job that asks for no number of them.
        task.environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES")
    print(f"Sweep of {count} job{'' if count == 1 else 's'} in {shown(folder)}")
    again = command_line(line.command, resume=final_place(folder))
    continuation = f"To continue: {again}"
    try:
        hydra.multirun(line.config_name or line.command, task, overrides, False)
    except KeyboardInterrupt as stop:
        sweeps.print_jobs(folder)
        stop.add_note(continuation)
        raise
    except Exception as error:  # jobs catch their own errors, so this is the launcher's
        sweeps.print_jobs(folder)
        raise BcdlError(f"The sweep stopped. {describe(error).strip()}\n{continuation}") from error
    statuses = [record.status for record in sweeps.print_jobs(folder)]
    if unfinished := len(statuses) - statuses.count("finished"):
        failure = BcdlError(f"{unfinished} of {len(statuses)} jobs failed.")
        if is_draft(folder):
            failure.add_note(f"The earlier results in {shown(folder.parent)} are unchanged.")
        if "worse" in statuses:
            failure.add_note(f"To accept each {WORSE}: {again} allow_worse=true")
        raise failure
    if is_draft(folder):
        sweeps.replace_earlier(folder)
    print(f"\nNext: {command_line('report', runs=final_place(folder))}")


def _threads(launcher: DictConfig, count: int) -> int | None:
    """Each job's share of the cores, or None where jobs run in turn."""
    kind = launcher._target_.rpartition(".")[2]
    if kind == "BasicLauncher":
        return None
    if kind == "SlurmLauncher" or launcher.get("cpus_per_task"):
        return launcher.cpus_per_task or 1
    import joblib  # type: ignore[import-untyped]

    at_once = joblib.effective_n_jobs(launcher.n_jobs) if "n_jobs" in launcher else count
    limit = os.environ.get("OMP_NUM_THREADS", "")
    cores = int(limit) if limit.isdigit() else joblib.cpu_count()
    return max(1, cores // min(at_once, count))

"""Sweeps: every job gets its turn, its folder and its share of the cores."""

import math
from pathlib import Path

import pytest
from command_line import call, read, refuse, save_data, slow, succeed, tiny
from hydra.types import RunMode

from bcdl.cli import sweep
from bcdl.runs.commands import datasets, train


@pytest.fixture
def keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tiny(save_data("data.npz"))


def losses(folder):
    return [epoch["loss"] for epoch in read(Path(folder, "train.json"))["epochs"]]


def test_a_failing_job_stops_no_other(keys, monkeypatch):
    returned = []

    def recorded(task, composed, original=sweep.Task.__call__):
        returned.append(original(task, composed))
        return returned[-1]

    monkeypatch.setattr(sweep.Task, "__call__", recorded)
    result = call("train", *keys, "model=dropblock,none", "-m", "seed=1", "out=a,${b}")
    assert result.status == 1
    assert "1 of 2 jobs failed" in result.err
    assert "Job 0: DropBlock" in result.out
    assert returned == [math.inf, read(Path("a,${b}/1/train.json"))["val_error"]]
    succeed("train", *keys, "model=none", "seed=1", "out=alone")
    assert losses("a,${b}/1") == losses("alone")


@pytest.mark.slow
def test_a_sweep_that_came_to_nothing_leaves_nothing(keys):
    result = call("-m", "train", *keys, "seed=-1,1", "net.hiden=1")
    assert "Job 0: seed must be" in result.out
    assert "Job 1: Unknown key net.hiden" in result.out
    assert not Path("outputs").exists()


def test_a_sweep_resumes_without_repeating_a_job(keys, monkeypatch):
    seeds = []

    def fit(*args, original=train.fit, **options):
        seeds.append(options["seed"])
        if seeds == [0, 1]:
            raise KeyboardInterrupt
        return original(*args, **options)

    monkeypatch.setattr(train, "fit", fit)
    result = call("train", "-m", *keys, "seed=0,1", "out=s")
    assert result.status == 130
    assert "bcdl train resume=s" in result.err
    assert "overwrite=true" in refuse("train", "-m", *keys, "seed=0,1", "out=s")
    monkeypatch.chdir("s")
    succeed("train", "resume=.")
    assert seeds == [0, 1, 1]


@pytest.mark.slow
def test_paths_sweep(keys):
    save_data("1e3.npz", seed=1)
    succeed("train", "-m", *keys, "data.path=data.npz,1e3.npz", "train.epochs=1", "out=s")
    assert "would delete" in refuse("eval", "-m", "run=s/0,s/1", "out=s", "overwrite=true")
    assert len({read(Path(f"s/{job}/job.json"))["data_hash"] for job in (0, 1)}) == 2


def test_data_is_fetched_once_before_any_job(keys, monkeypatch):
    fetched = []

    def load_dataset(config):
        fetched.append(config.data["_target_"].rpartition(".")[2])
        assert not Path("s/0").exists()

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(sweep, "execute", lambda job: 0.0)
    call("train", "-m", "data=kmnist", "seed=0,1", "out=s")
    assert fetched == ["kmnist"]


@pytest.mark.slow
def test_joblib_runs_jobs_elsewhere_with_a_share_of_the_cores(keys, monkeypatch):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    monkeypatch.setenv("OMP_NUM_THREADS", "6")
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    # One job that cannot start, so that only one worker spends seconds on importing torch.
    call("train", "-m", *keys, "seed=-1,0", *launcher, "out=s")
    record = read(Path("s/1/job.json"))
    assert (record["status"], record["threads"]) == ("finished", 3)
    assert "seed must be" in Path("s/0/log.txt").read_text()
    assert "epoch 3/3" in Path("s/1/log.txt").read_text()


@pytest.mark.parametrize("typed", [None, slow(60), slow(5)])
def test_local_jobs_have_no_time_limit_unless_given_one(keys, monkeypatch, typed):
    plugin = pytest.importorskip("hydra_plugins.hydra_submitit_launcher.submitit_launcher")
    minutes = []

    def multirun(hydra, name, task, overrides, *_):
        config = hydra.compose_config(name, overrides, RunMode.MULTIRUN)
        assert config.hydra.launcher._target_.startswith(plugin.__name__)
        minutes.append(config.hydra.launcher.timeout_min)

    monkeypatch.setattr(sweep.Hydra, "multirun", multirun)
    limit = [f"hydra.launcher.timeout_min={typed}"] if typed else []
    call("train", "-m", *keys, "hydra/launcher=submitit_local", *limit)
    assert minutes == [typed] if typed else minutes[0] > 365 * 24 * 60

"""Whole jobs: their results, and what they leave as they found it."""

from pathlib import Path

import numpy as np
import pytest
import torch
from command_line import read, refuse, succeed, tiny
from stored_jobs import TUNE, content

import bcdl
from bcdl.runs.commands import train


def test_the_results_describe_the_file(whole, data):
    summary, arrays = read(whole / "compress.json"), np.load(data)
    predicted = bcdl.load(whole / "model.bcdl").predict(arrays["x_test"]).argmax(1)
    assert summary["bytes"] == len(content(whole))
    assert summary["test_error"] == pytest.approx(100 * np.mean(predicted != arrays["y_test"]))
    assert len(read(whole / "train.json")["epoch_seconds"]) == 3
    record = read(whole / "job.json")
    assert (record["status"], record["seed"], record["device"]) == ("finished", 3, "cpu")
    assert record["objective"] == summary["val_error"]
    assert record["versions"]["torch"] == torch.__version__


def test_train_then_compress_is_run(whole, trained):
    printed = succeed("compress", f"run={trained}", TUNE, "device=cpu", "out=small")
    assert content("small") == content(whole)
    assert "estimates" in printed
    assert "changed" not in printed
    assert Path("small", read(Path("small/job.json"))["run"]).resolve() == trained


def test_a_job_leaves_torch_as_it_found_it(trained):
    threads = torch.get_num_threads()
    succeed("eval", f"run={trained}", f"threads={threads + 1}", "samples=2", "out=e")
    assert read(Path("e/job.json"))["threads"] == threads + 1
    assert torch.get_num_threads() == threads
    assert torch.tensor(1e-40) * 1 > 0


def test_tensorboard_reads_the_scalars(data):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    succeed("train", *tiny(data), "tensorboard=true", "out=t")
    logged = events.EventAccumulator("t/tensorboard").Reload().Scalars("loss")
    losses = [epoch["loss"] for epoch in read(Path("t/train.json"))["epochs"]]
    assert [scalar.value for scalar in logged] == pytest.approx(losses)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_job_on_the_gpu(data):
    succeed("run", *tiny(data), TUNE, "device=auto", "out=job")
    assert read(Path("job/job.json"))["device"] == "cuda"
    assert read(Path("job/compress.json"))["test_error"] < 20


@pytest.mark.parametrize(
    ("allocate", "sweep"),
    [
        (lambda: torch.empty(10**16), ["-m"]),
        (lambda: np.empty(10**16), []),
        (lambda: torch.empty(10**18, 99), []),
    ],
)
def test_too_little_memory_names_the_key_to_lower(data, monkeypatch, allocate, sweep):
    monkeypatch.setattr(train, "fit", lambda *args, **keys: allocate())
    assert "lower train.batch_size" in refuse("train", *tiny(data), *sweep)

"""One job over two processes, on the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from command_line import read, save_data, succeed, tiny

from bcdl.data.examples import Examples
from bcdl.training import checkpoint, team
from bcdl.training.trainer import Plan

NET = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.act = nn.Linear(36, 8), nn.Linear(8, 3), lambda x: x.relu()

    def forward(self, x):
        return self.last(self.act(self.first(x.flatten(1))))
"""


@pytest.fixture
def keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    Path("net.py").write_text(NET)
    keys = [key for key in tiny(save_data(tmp_path / "data.npz")) if not key.startswith("net.")]
    return [*keys, "net=custom", "net.source=net.py:Net", "data.val_size=10", "threads=1"]


def weights(folder):
    return checkpoint.load(Path(folder, "checkpoint.pt"))["model"]


@pytest.mark.slow
def test_two_processes_take_the_steps_that_one_takes(keys):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    job = ["-m", "bcdl", "run", *keys, "-m", "model=none,bayes_compression", "max_bytes=400"]
    command = [sys.executable, *torchrun, "--nproc-per-node=2", *job, "out=two"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Processes: 2.") == 2  # once for each job
    for number in "01":
        record = read(Path("two", number, "compress.json"))
        assert record["stages"][-1]["name"] == "tuned"
        assert record["bytes"] <= 400
        assert record["test_error"] < 10
    # Without noise, the mean of two halves' gradients is the whole batch's.
    succeed("train", *keys, "model=none", "out=one")
    torch.testing.assert_close(weights("two/0"), weights("one"), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_tasks_of_a_submitit_job_share_it(keys, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    Path("net.py").write_text(f"{NET}\nimport os\nassert os.environ['CUDA_VISIBLE_DEVICES'] == '5'")
    launcher = ["hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2"]
    succeed("train", "-m", *keys, *launcher, "out=s")
    record = read(Path("s/0/job.json"))
    assert (record["status"], record["processes"]) == ("finished", 2)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "5"


@pytest.mark.parametrize(("examples", "lengths"), [(24, [4, 4]), (16, [4, 2]), (19, [4, 3])])
def test_ranks_share_each_batch_and_draw_their_own_noise(examples, lengths, monkeypatch):
    plan = Plan(Examples.whole(torch.zeros(examples, 1), torch.zeros(examples)), 1, 12, (0,))
    whole, shares, noises = plan.batches(0), [], set()
    monkeypatch.setattr(team, "size", lambda: 3)
    for rank in range(3):
        monkeypatch.setattr(team, "rank", lambda rank=rank: rank)
        shares.append(plan.batches(0))
        noises.add(torch.rand(()).item())
        assert list(map(len, shares[-1])) == lengths
    assert len(noises) == 3
    for batch, *parts in zip(whole, *shares, strict=True):
        assert set(torch.cat(parts).tolist()) == set(batch.tolist())

"""What a job takes from elsewhere: first weights, a teacher, and a user's own net."""

from pathlib import Path

import pytest
from command_line import read, refuse, save_data, succeed, tiny
from stored_jobs import TUNE, content


def test_init_takes_a_run(trained, data):
    succeed("train", *tiny(data), f"init={trained}", "model=none", "train.epochs=0", "out=again")
    for folder, out in ((trained, "a"), ("again", "b")):
        succeed("eval", f"run={folder}", f"out={out}")
    assert read(Path("a/eval.json"))["nll"] == pytest.approx(read(Path("b/eval.json"))["nll"], 1e-4)
    assert "another net" in refuse("train", *tiny(data), f"init={trained}", "net.hidden=[5,5]")


def test_a_teacher_trains_in_the_job_and_serves_again(trained):
    keys = ["compress", f"run={trained}", TUNE, "tune.distill=0.9", "device=cpu"]
    succeed(
        *keys,
        "+net@teacher.net=lenet300",
        "teacher.net.hidden=[9,9]",
        "teacher.train.epochs=1",
        "out=a",
    )
    succeed(*keys, "teacher.run=a/teacher", "out=b")
    assert content("a") == content("b")
    assert not Path("a/teacher/job.json").exists()


def test_a_teacher_of_other_data_is_refused_before_training(trained):
    keys = (*tiny(save_data(Path("other.npz"), side=7)), f"teacher.run={trained}")
    assert "Give a model that was made for this data" in refuse("run", *keys, "out=job")
    assert not Path("job/checkpoint.pt").exists()


def test_an_unsupported_op_is_named_before_training(data, tmp_path):
    Path("mine.py").write_text(
        "from torch import nn\n"
        "def Net():\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(36, 3), nn.Softshrink())\n"
    )
    keys = ("data=npz", f"data.path={data}", "net=custom", "net.source=mine.py:Net")
    message = refuse("run", *keys)
    assert "Softshrink" in message
    assert "weights_only=true" in message
    assert not (tmp_path / "outputs").exists()
    printed = succeed("train", *keys, "train.epochs=1")
    assert printed.index("only a weights-only file") < printed.index("epoch 1")
    assert "bcdl compress weights_only=true" in printed


def test_a_net_that_ends_in_a_softmax_is_not_trained(data):
    Path("soft.py").write_text(
        "from torch import nn\n"
        "def net(): return nn.Sequential(nn.Flatten(), nn.Linear(36, 3), nn.Softmax(1))\n"
    )
    keys = ("data=npz", f"data.path={data}", "net=custom", "net.source=soft.py:net")
    assert "return logits" in refuse("train", *keys)


def test_an_edit_that_spoils_a_trained_net_stops_the_job(data):
    code = "from torch import nn\ndef Net(): return nn.Sequential(nn.Flatten(), nn.Linear(36, 3))\n"
    Path("mine.py").write_text(code)
    keys = ("data=npz", f"data.path={data}", "net=custom", "net.source=mine.py:Net", "model=none")
    succeed("train", *keys, "train.epochs=20", "train.lr=0.02", "out=run")
    Path("mine.py").write_text(f"# A comment changes nothing.\n{code}")
    assert "has changed" in succeed("eval", "run=run")
    Path("mine.py").write_text(code.replace("3))", "3), nn.Threshold(99, 0))"))
    assert "Put the old code back" in refuse("compress", "run=run")

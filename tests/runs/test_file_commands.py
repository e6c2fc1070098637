"""The commands that take a finished job's file or folder."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from command_line import read, refuse, save_data, succeed, tiny
from stored_jobs import content

import bcdl


def test_eval_of_a_file(whole, data):
    file = f"file={whole / 'model.bcdl'}"
    succeed("eval", file, "data=npz", f"data.path={data}", "out=e")
    assert read(Path("e/eval.json"))["test_error"] == read(whole / "compress.json")["test_error"]
    assert "shape" in refuse("eval", file, "data=npz", f"data.path={save_data('a.npz', side=7)}")
    other = save_data("b.npz", classes=4)
    assert "class names" in refuse("eval", file, "data=npz", f"data.path={other}")


def test_predict_and_c_need_no_torch(whole, data):
    x = np.load(data)["x_test"][:4]
    np.save("x.npy", x)
    script = """
import sys
sys.modules["torch"] = None
from bcdl.cli import main
assert main(["predict", sys.argv[1], "input=x.npy"]) == 0
assert main(["export", sys.argv[1], "format=c", "out=."]) == 0
"""
    command = [sys.executable, "-c", script, f"file={whole / 'model.bcdl'}"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    expected = torch.from_numpy(bcdl.load(whole / "model.bcdl").predict(x)).softmax(1).max(1)
    _, classes, chances = zip(*(line.split("\t") for line in printed.splitlines()[:4]), strict=True)
    assert list(map(int, classes)) == expected.indices.tolist()
    assert list(map(float, chances)) == pytest.approx(expected.values.tolist(), abs=1e-4)
    assert "flash" in printed
    assert "model.c" in refuse("export", command[-1], "format=c", "out=.")


def test_report(whole):
    succeed("report", f"runs={whole}", "out=page")
    assert str(len(content(whole))) in Path("page/results.csv").read_text(encoding="utf-8")
    assert "overwrite=true" in refuse("report", f"runs={whole}", "out=page")


def test_a_file_that_ends_in_a_softmax_gets_no_second_one():
    torch.manual_seed(0)
    x, y = 5 * torch.randn(60, 4), torch.arange(60) % 3
    np.savez("d.npz", x_train=x[:30], y_train=y[:30], x_test=x[30:], y_test=y[30:])
    np.save("x.npy", x[30:])
    net = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Softmax(1))
    bcdl.compress(net, x[:1], bits=8).save("soft.bcdl")
    chances = bcdl.load("soft.bcdl").predict(x[30:].numpy())

    lines = succeed("predict", "file=soft.bcdl", "input=x.npy").splitlines()
    assert [float(line.split()[-1]) for line in lines] == pytest.approx(chances.max(1), abs=1e-4)
    succeed("eval", "file=soft.bcdl", "data=npz", "data.path=d.npz", "out=e")
    nll = -np.log(chances[np.arange(30), y[30:]]).mean()
    assert read(Path("e/eval.json"))["nll"] == pytest.approx(nll, rel=1e-4)


def test_a_file_with_no_task_gives_its_values_unless_told():
    torch.manual_seed(0)
    x = torch.randn(5, 4)
    np.save("x.npy", x)
    bcdl.compress(torch.nn.Linear(4, 2), x[:1]).save("m.bcdl")
    outputs = bcdl.load("m.bcdl").predict(x)

    def printed(*keys):
        lines = succeed("predict", "file=m.bcdl", "input=x.npy", *keys).splitlines()
        return np.array([line.split("\t")[1:] for line in lines], float)

    assert printed() == pytest.approx(outputs, abs=1e-5)
    assert printed("task=classification")[:, 0].tolist() == outputs.argmax(1).tolist()


@pytest.mark.slow
def test_control_characters_never_reach_the_terminal(data):
    names = ["a\tb", "c\nd\x1b[2J", "\u202eمی\u200cرود"]
    escaped = [r"a\tb", r"c\nd\x1b[2J", "\\u202eمی\u200cرود"]
    arrays = dict(np.load(data))
    arrays |= {key: np.array(names)[arrays[key]] for key in ("y_train", "y_test")}
    np.savez("odd.npz", **arrays)
    succeed("run", *tiny("odd.npz"), "tune.epochs=0", "bits=8", "out=odd")
    np.save("x\ty.npy", arrays["x_test"])
    lines = succeed("predict", "file=odd/model.bcdl", "input=x\ty.npy").splitlines()
    assert {line.split("\t")[1] for line in lines} == set(escaped)
    assert escaped[1] in refuse("eval", "run=odd", f"data.path={data}")
    assert "\x1b" not in refuse("predict", "file=\x1b[2J.bcdl")

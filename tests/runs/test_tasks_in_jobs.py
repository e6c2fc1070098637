"""Tables of each task, from a CSV to a file and its predictions."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from command_line import read, refuse, slow, succeed
from safetensors.torch import save_file

import bcdl

QUICK = ["train.epochs=25", "tune.epochs=1", "device=cpu"]


@pytest.fixture(autouse=True)
def columns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    a, b, red = *rng.normal(size=(2, 400)), rng.random(400) < 0.5
    columns = {
        "pressure": 101_325 + 50 * a,
        "width": b / 1000,
        "colour": np.where(red, "red", "blue"),
        "state": np.where(a + b + red > 0.5, "on", "off\x1b"),
        "price": 5e5 + 1e5 * (a + red),
        "gap": 0.01 * b,
        "high": (a > 0).astype(int),
        "wide": (b > 0).astype(int),
    }
    with Path("t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return columns


def table(target):
    return [
        "data=csv",
        "data.path=t.csv",
        f"data.target={target}",
        "data.features=[pressure,width,colour]",
    ]


def predicted():
    lines = succeed("predict", "file=job/model.bcdl", "input=t.csv").splitlines()
    return [line.split("\t")[1:] for line in lines]


@pytest.mark.parametrize("task", [slow("classification"), "binary"])
def test_classes(columns, task):
    printed = succeed("run", *table("state"), *QUICK, f"task={task}", "out=job")
    assert "\x1b" not in printed
    assert "The file is close to its model, on 64 validation examples: error" in printed
    said = np.array([answer[0] for answer in predicted()])
    assert np.mean((said == "on") == (columns["state"] == "on")) > 0.9
    for name in ("train", "eval", "compress"):
        record = read(Path(f"job/{name}.json"))
        assert (record["task"], set(record["test_metrics"]["recall"])) == (task, {"on", "off\x1b"})
    succeed("eval", "file=job/model.bcdl", *table("state"), "out=again")
    assert read(Path("again/eval.json"))["test_metrics"] == record["test_metrics"]
    assert "colour=red" in succeed("inspect", "file=job/model.bcdl")
    assert "takes the feature" in refuse("eval", "run=job", "data.features=[width,pressure,colour]")


def test_regression_answers_in_the_targets_units(columns):
    succeed("run", *table("[price,gap]"), *QUICK, "samples=3", "out=job")
    truth = np.stack([columns["price"], columns["gap"]], 1)
    values = np.array(predicted(), float)
    assert (np.square(values - truth).mean(0) < 0.05 * truth.var(0)).all()
    np.testing.assert_allclose(bcdl.load("job/model.bcdl").predict(columns), values, rtol=1e-4)
    assert set(read(Path("job/compress.json"))["val_metrics"]["r2"]) == {"price", "gap"}
    succeed("train", *table("[price,gap]"), "init=job", "train.epochs=0", "out=copy")
    succeed("eval", "run=copy", "out=copy")
    errors = [read(Path(name))["test_error"] for name in ("job/train.json", "copy/eval.json")]
    assert errors[0] == pytest.approx(errors[1], rel=1e-3)


@pytest.mark.slow
def test_several_labels(columns):
    succeed("run", *table("[high,wide]"), *QUICK, "out=job")
    found = np.array([["high" in answer, "wide" in answer] for answer in predicted()])
    assert np.mean(found == np.stack([columns["high"], columns["wide"]], 1)) > 0.9


@pytest.mark.slow
def test_class_weights_move_the_recalls():
    recalls = []
    for number, weights in enumerate(("{on:30}", "{on:0.03}")):
        keys = (*table("state"), "data.features=[width]", f"train.class_weights={weights}")
        succeed("train", *keys, "train.epochs=10", f"out={number}")
        recalls.append(read(Path(f"{number}/train.json"))["test_metrics"]["recall"]["on"])
    assert recalls[0] > 90 > 30 > recalls[1]


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.slow
def test_trained_weights_are_compressed_without_a_run(weights_only):
    x = torch.randn(300, 8)
    net = torch.nn.Sequential(torch.nn.Linear(8, 3))
    np.savez("d.npz", x_train=x.numpy(), y_train=net(x).argmax(1).numpy())
    save_file(net.state_dict(), "w.safetensors")
    Path("mine.py").write_text(
        "from torch import nn\ndef net(): return nn.Sequential(nn.Linear(8, 3))"
    )
    keys = ["net=custom", "net.source=mine.py:net", "data=npz", "data.path=d.npz"]
    assert "init=FILE" in refuse("compress", *keys)
    succeed("compress", *keys, "init=w.safetensors", f"weights_only={weights_only}", "out=job")
    summary, small = read(Path("job/compress.json")), bcdl.load("job/model.bcdl")
    assert (summary["bytes"], small.weights_only) == (small.nbytes, weights_only)
    assert summary["test_error"] <= 10
    assert Path(f"job/{summary['chosen']}.bcdl").read_bytes() == small.content
    assert {"calibrated", "tuned"} < {path.stem for path in Path("job").glob("*.bcdl")}


@pytest.mark.slow
def test_a_useless_file_is_not_recommended():
    rng = np.random.default_rng(0)
    np.savez("d.npz", x_train=rng.normal(size=(900, 4)), y_train=np.arange(900) % 3)
    printed = succeed(
        "run", "data=npz", "data.path=d.npz", "net=mlp", "train.epochs=0", "tune.epochs=0"
    )
    assert "no better than a constant" in printed
    assert "bcdl export" not in printed

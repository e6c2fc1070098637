"""`bcdl compress init=FILE` on inputs without labels, and on token ids."""

import csv
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from command_line import read, refuse, succeed
from safetensors.torch import load_file, save_file

import bcdl

NETS = """from torch import nn
def dense():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
def tokens():
    return nn.Sequential(nn.Embedding(200, 4), nn.Flatten(), nn.Linear(32, 3))
def images():
    return nn.Sequential(nn.Flatten(), nn.Linear(48, 3))
"""
rng = np.random.default_rng(0)
INPUTS = {
    "dense": rng.normal(size=(600, 8)).astype(np.float32),
    "tokens": rng.integers(0, 200, (600, 8)),
    "images": rng.integers(0, 256, (600, 4, 4, 3), np.uint8),
}


def new_net(name):
    return runpy.run_path("nets.py")[name]()


def saved(name, labels=None):
    """A net whose weights and inputs are in files, and the keys that name them."""
    Path("nets.py").write_text(NETS)
    net, x = new_net(name), INPUTS[name]
    save_file(net.state_dict(), "w.safetensors")
    np.savez("d.npz", x_train=x, **({"y_train": labels(net, x)} if labels else {}))
    keys = f"net=custom net.source=nets.py:{name} init=w.safetensors data=npz data.path=d.npz"
    return net, keys.split()


def answers(net, x):
    return net(torch.as_tensor(x)).detach().numpy()


def assert_alike(found, expected):
    assert np.square(found - expected).mean() < 0.05 * expected.var(0).mean()


def report(runs):
    succeed("report", f"runs={runs}", "out=page")
    assert "cannot be shown" not in Path("page/report.html").read_text("utf-8")
    with Path("page/results.csv").open(encoding="utf-8-sig") as table:
        return list(csv.DictReader(table))


def test_inputs_alone_give_a_calibrated_file_with_its_graph():
    (net, keys), x = saved("dense"), INPUTS["dense"]
    printed = succeed("compress", *keys, "out=job")
    assert "fine-tune" not in printed
    assert {path.stem for path in Path("job").glob("*.bcdl")} == {"calibrated", "model"}
    assert_alike(bcdl.load("job/model.bcdl").predict(x), answers(net, x))
    assert "close" in succeed("inspect", "file=job/model.bcdl")
    assert "model.c" in succeed("export", "file=job/model.bcdl", "format=c")
    assert "y_train" in refuse("eval", "file=job/model.bcdl")


@pytest.mark.parametrize("name", ["dense", "tokens"])
def test_inputs_alone_give_a_weights_only_file(name):
    (net, keys), x = saved(name), INPUTS[name]
    assert "pixel" not in succeed("compress", *keys, "weights_only=true", "out=job")
    assert "weights only" in succeed("inspect", "file=job/model.bcdl")
    succeed("export", "file=job/model.bcdl", "format=safetensors", "out=.")
    loaded = new_net(name)
    loaded.load_state_dict(load_file("model.safetensors"))
    assert_alike(answers(loaded, x), answers(net, x))


def test_integer_c_takes_the_inputs_of_its_job():
    succeed("compress", *saved("dense")[1], "bits=8", "out=job")
    assert "Wrote" in succeed("export", "file=job/model.bcdl", "format=c", "integer=true")


def test_any_tune_key_asks_for_fine_tuning():
    assert "fine-tune" in succeed("compress", *saved("dense")[1], "tune.epochs=1", "out=job")
    assert Path("job/tuned.bcdl").exists()


@pytest.mark.parametrize("keys", ["tune.distill=0.5", "+net@teacher.net=mlp data.outputs=3"])
def test_a_loss_on_labels_is_refused_without_them(keys):
    assert "labels" in refuse("compress", *saved("dense")[1], *keys.split())


@pytest.mark.slow
def test_a_sweep_and_its_report():
    succeed("compress", "-m", *saved("dense")[1], "bits=6,8", "out=s")
    sizes = [str(Path(f"s/{number}/model.bcdl").stat().st_size) for number in (0, 1)]
    found = [(row["status"], row["bytes"], row["file_test_error"]) for row in report("s")]
    assert found == [("finished", size, "") for size in sizes]
    assert f"{sizes[1]} B, close" in Path("page/report.html").read_text("utf-8")
    coarse, fine = (read(Path(f"s/{number}/job.json"))["objective"] for number in (0, 1))
    assert coarse >= fine
    assert succeed("compress", "resume=s").count("already finished") == 2


def test_token_ids_with_labels_are_tuned_into_a_weights_only_file():
    _, keys = saved("tokens", labels=lambda net, x: answers(net, x).argmax(1))
    assert "weights_only=true" in refuse("compress", *keys)
    succeed("compress", *keys, "weights_only=true", "bits=8", "tune.epochs=1", "out=job")
    [row] = report("job")
    assert float(row["file_test_error"]) == read(Path("job/compress.json"))["test_error"] < 5


def test_a_weights_only_file_says_how_its_model_takes_pixels():
    def usual(x):
        return torch.tensor(x / 127.5 - 1).float().movedim(-1, 1)

    net, keys = saved("images", labels=lambda net, x: answers(net, usual(x)).argmax(1))
    keys += ["weights_only=true", "tune.epochs=0", "bits=8"]
    printed = succeed("compress", *keys, "out=job")
    assert "(N, 3, 4, 4)" in printed
    divisor, shift = map(float, re.search(r"pixel / ([\d.]+) - ([\d.]+)", printed).groups())
    loaded, x = new_net("images"), INPUTS["images"]
    bcdl.load("job/model.bcdl").load_into(loaded)
    as_told = torch.tensor(x / divisor - shift).float().movedim(-1, 1)
    assert_alike(answers(loaded, as_told), answers(net, usual(x)))
    assert "holds no scaling" not in succeed("compress", *keys, "pixels.mean=0.5", "pixels.std=0.5")


def test_a_stated_task_is_checked_by_its_classes():
    printed = succeed("compress", *saved("dense")[1], "task=classification", "bits=8")
    assert "of the answers change" in printed

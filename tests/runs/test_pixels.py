"""Trained weights get pixels as they were trained on them."""

import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from command_line import read, refuse, slow, succeed

import bcdl

NET = """from torch import nn
def Net():
    return nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(), nn.AvgPool2d(4), nn.Flatten(),
                         nn.Linear(6, 4))
"""
KEYS = ("net=custom", "net.source=mine.py:Net", "data=npz", "data.path=d.npz", "device=cpu")
QUICK = ("tune.epochs=0", "bits=10")
IMAGENET = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Saves images whose class is their brightness, and trains on them with a given scaling."""
    monkeypatch.chdir(tmp_path)
    y = np.arange(400) % 4
    x = np.random.default_rng(0).integers(0, 50, (400, 4, 4, 3)) + 50 * y[:, None, None, None]
    np.savez("d.npz", x_train=x.astype(np.uint8), y_train=y)
    Path("mine.py").write_text(NET)

    def trained(scale, mean, std):
        net = runpy.run_path("mine.py")["Net"]()
        inputs = torch.tensor((x / scale - mean) / std).float().movedim(-1, 1)
        optimiser = torch.optim.Adam(net.parameters(), lr=0.05)
        for _ in range(80):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(net(inputs), torch.tensor(y)).backward()
            optimiser.step()
        torch.save(net.state_dict(), "w.pt")
        return x, net(inputs).detach().numpy()

    return trained


@pytest.mark.parametrize(
    ("scaling", "name"), [slow((255, 0, 1), "ToTensor"), ((255, *IMAGENET), "ImageNet")]
)
def test_another_scaling_is_asked_for_and_goes_in_the_file(train, scaling, name):
    x, outputs = train(*scaling)
    question = refuse("compress", *KEYS, "init=w.pt", *QUICK)
    line = next(line for line in question.splitlines() if name in line)
    assert line.endswith(" 0.0% error")
    succeed("compress", *KEYS, "init=w.pt", *QUICK, *shlex.split(line.split(" for ")[0]), "out=a")
    predicted = bcdl.load("a/model.bcdl").predict(x)
    np.testing.assert_allclose(predicted, outputs, atol=0.03 * np.abs(outputs).max())
    twin = bcdl.load("a/model.bcdl").to_integer(x).twin
    assert (twin.predict(x).argmax(1) == outputs.argmax(1)).all()


def test_the_usual_scaling_needs_no_keys(train):
    train(255, 0.5, 0.5)
    succeed("train", *KEYS, "init=w.pt", "model=none", "train.epochs=0", "out=a")
    assert read(Path("a/train.json"))["test_error"] == 0


def test_weights_that_work_with_no_scaling_are_asked_about(train):
    train(255, 5, 0.3)
    assert "pixels.mean" in refuse("train", *KEYS, "init=w.pt")


@pytest.mark.slow
def test_a_run_hands_its_scaling_on(train):
    train(255, 0, 1)
    plain = (*KEYS, "model=none", "train.epochs=0")
    succeed("train", *plain, "init=w.pt", "pixels.scale=255", "out=a")
    succeed("train", *plain, "init=a", "out=b")
    succeed("eval", "run=b", "out=e")
    assert read(Path("e/eval.json"))["test_error"] == 0
    assert "pixels.scale=255" in refuse("compress", "run=a", "pixels.scale=1")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("pixels.mean=[0,0]", "3 channels"),
        ("pixels.std=0", "above 0"),
        ("pixels.men=0", "Did you mean pixels.mean?"),
        ("pixels.scale=1 data.pixels=false", "as it is stored"),
    ],
)
def test_a_mistake_in_the_keys(train, keys, message):
    assert message in refuse("train", *KEYS, *keys.split())

"""What a model was trained on is never among the examples that a later job holds out."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from command_line import read, refuse, slow, succeed

from bcdl.runs.commands import eval as evaluation

NET = ("net=mlp", "net.hidden=[64]", "model=none", "train.epochs=25", "device=cpu")


def save(path, rows, test=None):
    """Random labels, which a net can only learn by heart. An example's first value is its row."""
    x = np.random.default_rng(0).normal(size=(400, 20)).astype(np.float32)
    y = np.random.default_rng(1).integers(0, 2, 400)
    x[:, 0] = np.arange(400) * 37 % 400 / 400
    more = {"x_test": x[test], "y_test": y[test]} if test is not None else {}
    np.savez(path, x_train=x[rows], y_train=y[rows], g_train=np.asarray(rows) // 5, **more)
    return ["data=npz", f"data.path={path}"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    home = tmp_path_factory.mktemp("stored")
    keys = save(home / "first.npz", range(300))
    succeed("run", *keys, *NET, "tune.epochs=0", "bits=8", f"out={home / 'run'}")
    return home / "run"


@pytest.fixture
def run(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(stored, "run"))


@pytest.fixture
def splits(monkeypatch):
    """Runs `bcdl eval`, and returns the examples of each split that it was given."""
    found = []

    def evaluate(job, dataset, predictor):
        parts = (dataset.train, dataset.val, dataset.test)
        found[:] = [set(part.inputs[part.rows, 0].tolist()) for part in parts]
        return 0.0

    monkeypatch.setattr(evaluation, "_evaluate", evaluate)
    return lambda *words: (succeed("eval", *words), *found)[1:]


@pytest.mark.parametrize("noted", [True, False], ids=["noted", "before version 3"])
@pytest.mark.parametrize("source", ["run=run", slow("file=run/model.bcdl")])
@pytest.mark.parametrize("change", ["grown", slow("other keys")])
def test_each_example_keeps_its_split(run, splits, source, change, noted):
    train, val, test = splits(source)
    if not noted:
        (run / "splits.npz").unlink()
    grown = change == "grown"
    keys = save("more.npz", range(399, -1, -1))[1:] if grown else ["data.test_size=0.5"]
    _, val_now, test_now = splits(source, *keys)
    assert not train & (val_now | test_now)
    assert not val & test_now
    assert test < test_now if grown else test == test_now


def test_what_was_seen_is_handed_on(run, splits):
    train, *_ = splits("run=run")
    succeed("train", *save("b.npz", range(300, 400)), *NET, "init=run", "out=second")
    _, val, test = splits("run=second", *save("all.npz", range(400)))
    assert not train & (val | test)


def test_training_on_with_more_rows_is_measured_honestly(run):
    keys = save("more.npz", range(399, -1, -1))
    succeed("train", *keys, *NET, "init=run", "train.epochs=0", "data.test_size=0.3", "out=on")
    assert read(Path("on/train.json"))["test_error"] > 30


def test_a_test_file_of_trained_examples_is_refused(run, splits):
    train = splits("run=run")[0]
    rows = [row for row in range(300) if np.float32(row * 37 % 400 / 400) in train]
    keys = save("b.npz", range(300, 400), test=rows)
    assert "no test example is left" in refuse("eval", "run=run", *keys)


def test_groups_that_were_trained_on_are_refused(run):
    assert "groups are not new" in refuse("eval", "run=run", "data.group=g")


def test_an_older_run_whose_data_was_edited_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    succeed("train", *save("d.npz", range(300)), *NET, "train.epochs=0", "out=run")
    Path("run/splits.npz").unlink()
    save("d.npz", range(400))
    assert "Put the old data back" in refuse("eval", "run=run")


def test_the_same_data_and_new_data_are_left_alone(run):
    assert "Note" not in succeed("eval", "run=run", "data.limit=9")
    assert "Note" not in succeed("eval", "run=run", *save("new.npz", range(300, 400)))

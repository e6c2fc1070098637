"""Optimisers, schedules, early stopping and precision."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from command_line import read, refuse, save_data, succeed, tiny
from torch import nn
from torch.optim import lr_scheduler

import bcdl
from bcdl.data.examples import Examples
from bcdl.tasks.task import Task
from bcdl.training.elbo import fit
from bcdl.training.metrics import evaluate
from bcdl.training.recipe import Recipe
from bcdl.training.schedules import Cosine, Linear, Steps


def noise(count):
    return Examples.whole(torch.randn(count, 20), torch.randint(3, (count,)))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Cosine(), partial(lr_scheduler.CosineAnnealingLR, T_max=20)),
        (Linear(0), partial(lr_scheduler.LinearLR, start_factor=1, end_factor=0, total_iters=20)),
        (Steps([0.5, 0.75]), partial(lr_scheduler.MultiStepLR, milestones=[10, 15])),
    ],
)
def test_schedules_are_torchs(ours, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    schedule = theirs(optimizer)
    for step in range(20):
        assert ours(step / 20) == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()


def test_another_rule_takes_its_own_steps():
    data, plain = noise(16), nn.Linear(20, 3)
    model, rule = bcdl.convert(plain, "none"), partial(torch.optim.SGD, momentum=0.9)
    list(fit(model, data, data, Recipe(4, 16, lr=0.1), rule=rule, schedule=Steps()))
    oracle = rule(plain.parameters(), lr=0.1)
    for _ in range(4):
        oracle.zero_grad()
        F.cross_entropy(plain(data.inputs), data.targets).backward()
        oracle.step()
    torch.testing.assert_close(model.weight, plain.weight)


def test_early_stopping_returns_to_the_best_epoch_also_when_resumed(tmp_path):
    train, val, recipe = noise(40), noise(40), Recipe(60, 8, lr=0.02, patience=3)
    model = bcdl.convert(nn.Linear(20, 3), "none")
    interrupted, resumed = copy.deepcopy(model), copy.deepcopy(model)
    losses = [epoch.val_nll for epoch in fit(model, train, val, recipe)]
    assert len(losses) == losses.index(min(losses)) + 1 + 3 < 60
    assert evaluate(model, val, Task()).nll == pytest.approx(min(losses))

    for epoch in fit(interrupted, train, val, recipe, checkpoint=tmp_path / "c.pt"):
        if epoch.epoch == len(losses) - 1:
            break
    assert len(list(fit(resumed, train, val, recipe, checkpoint=tmp_path / "c.pt"))) == len(losses)
    assert torch.equal(resumed.weight, model.weight)


def test_early_stopping_waits_for_magnitude_pruning():
    model = bcdl.convert(nn.Linear(20, 3), "magnitude_pruning", min_weights=1, every=1)
    list(fit(model, noise(40), noise(40), Recipe(30, 8, lr=0.02, patience=1)))
    assert model.mask.sum() == 6


@pytest.mark.slow
def test_a_job_says_what_patience_did_and_seeds_of_unlike_length_have_curves(tmp_path):
    keys = [*tiny(save_data(tmp_path / "data.npz")), "train.patience=1", "train.epochs=12"]
    assert "has no effect" in succeed("train", *keys, "model=sparse_vd", f"out={tmp_path / 'vd'}")
    keys += ["train.lr=0.3", "optimizer.betas=[0.8,0.9]", "schedule.hold=0.9", "seed=0,1,2"]
    assert "Went back to epoch" in succeed("train", "-m", *keys, f"out={tmp_path / 'runs'}")
    records = [read(path) for path in tmp_path.glob("runs/*/train.json")]
    for record in records:
        losses = [epoch["val_nll"] for epoch in record["epochs"]]
        assert losses[record["kept_epoch"] - 1] == min(losses)
    assert len({len(record["epochs"]) for record in records}) > 1
    succeed("report", f"runs={tmp_path / 'runs'}", f"out={tmp_path / 'report'}")
    assert list(tmp_path.glob("report/report_figures/curves1.*"))


def test_bfloat16_is_for_the_products_alone():
    model, data, seen = bcdl.convert(nn.Sequential(nn.Linear(20, 3))), noise(16), set()
    model[0].register_forward_hook(lambda layer, x, y: seen.add((layer.training, y.dtype)))
    list(fit(model, data, data, Recipe(2, 8, precision="bfloat16")))
    assert {dtype for training, dtype in seen if training} == {torch.bfloat16}
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_the_keys_reach_training_and_tuning(tmp_path):
    keys = [*tiny(save_data(tmp_path / "data.npz")), f"out={tmp_path / 'run'}"]
    options = "optimizer=sgd schedule=cosine schedule.warmup=0.1 train.lr=0.1 train.patience=2"
    keys.append("train.epochs=8")
    tuning = ["train.precision=bfloat16", "tune.precision=bfloat16", "tune.epochs=1"]
    assert "optimizer=sgd schedule=cosine" in succeed("run", *keys, *options.split(), *tuning)
    assert read(tmp_path / "run/compress.json")["stages"][-1]["test_error"] < 10
    for mistake, remedy in {
        "optimizer=sgd optimizer.lr=1": "train.lr",
        "optimizer=sgd optimizer.momentum=-1": "momentum",
        "optimizer.momentum=0.5": "Unknown key optimizer.momentum",
        "optimizer.lr=0.5": "train.lr",
        "schedule.hold=2": "from 0 to 1",
        "schedule=steps schedule.at=[30]": "shares of the run",
    }.items():
        assert remedy in refuse("train", *keys, "overwrite=true", *mistake.split())

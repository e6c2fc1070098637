"""Which stages a job gets, the search that they share, and what happens to a worse file."""

import numpy as np
import pytest
import torch
from piped import job_of
from torch import nn

import bcdl
from bcdl import Tuning
from bcdl.compression.data import Data
from bcdl.compression.finetune.polish import polish
from bcdl.compression.finetune.recover import recover
from bcdl.compression.pipeline import plan
from bcdl.compression.prune.groups import remove_dead_groups, remove_groups
from bcdl.compression.search import search
from bcdl.data.examples import Examples

NONE, SHORT, LONG = (Tuning(epochs=epochs, batch_size=8) for epochs in (0, 1, 300))


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))


@pytest.mark.parametrize(
    ("method", "data", "options", "stages"),
    [
        (None, None, {}, "plain"),
        ("bayes_compression", None, {}, "pruned dead plain"),
        ("bayes_compression", "labels", {"tune": NONE}, "pruned dead plain"),
        ("bayes_compression", "labels", {"tune": SHORT}, "pruned dead plain tuned"),
        ("bayes_compression", "inputs", {"tune": NONE}, "pruned dead calibrated"),
        (None, "labels", {"tune": NONE}, "calibrated"),
        (None, "labels", {"tune": NONE, "step": 1}, "plain"),
        (None, "labels", {"tune": SHORT}, "calibrated polished"),
        (None, "labels", {"tune": LONG}, "calibrated tuned"),
        (None, "inputs", {"tune": LONG}, "calibrated polished"),
        (None, "inputs", {"tune": Tuning(lr=0.1)}, "calibrated tuned"),
        (None, "inputs", {"tune": NONE, "max_ram": 500}, "narrowed calibrated"),
        (None, "inputs", {"tune": NONE, "max_compute": 1}, "calibrated"),
        (None, "inputs", {"tune": NONE, "max_compute": 0.5}, "groups calibrated"),
        (None, "labels", {"tune": LONG, "max_compute": 0.5}, "groups recovered calibrated"),
    ],
)
def test_the_options_give_the_documented_stages(method, data, options, stages):
    net, x = mlp(), torch.randn(40, 6)
    examples = Examples.whole(x, net(x).argmax(1) if data == "labels" else None)
    model = bcdl.convert(net, method) if method else net
    options = options | {"weights_only": "max_ram" not in options}
    job = job_of(model, x, Data(*examples.hold_out(10)) if data else None, **options)
    known = {
        polish: "polished",
        remove_dead_groups: "dead",
        remove_groups: "groups",
        recover: "recovered",
    }
    names = [known.get(stage.apply, stage.name) for stage in plan(job)]
    assert names == stages.split()


def test_the_stages_are_printed_before_they_run(capsys):
    x = torch.randn(64, 6)
    with pytest.raises(bcdl.BcdlError, match="No working model"):
        bcdl.compress(mlp(), x, weights_only=True, calibration=x, max_bytes=10)
    lines = capsys.readouterr().err.splitlines()
    assert [line.split(":")[0].strip() for line in lines] == [
        "1. quantize",
        "2. encode",
        "3. evaluate",
    ]
    assert "8 inputs held out of calibration" in lines[-1]


@pytest.mark.parametrize("start", [None, 1e-3, 1, 900])
@pytest.mark.parametrize("power", [0.3, 1, 4])
@pytest.mark.parametrize("limit", [1e-9, 0.07, 1e9])
def test_the_search_finds_what_trying_all_would(start, power, limit):
    settings = np.geomspace(1e-3, 1e3, 50).tolist()
    best = max((x for x in settings if x <= limit), default=settings[0])
    assert search(settings, str, lambda x: (float(x) / limit) ** power, start=start) == (
        best,
        str(best),
    )


def test_a_search_that_leaps_needs_two_tries_where_use_is_in_proportion():
    tried = []
    settings = np.geomspace(1e-3, 1e3, 400).tolist()
    found, _ = search(settings, lambda x: tried.append(x) or x, lambda x: x / 7, start=1, near=0.8)
    assert (len(tried), 0.8 * 7 < found <= 7) == (2, True)


def test_a_worse_file_is_an_error_that_holds_it(tmp_path):
    net, x = mlp(), torch.randn(256, 6)
    options = {"weights_only": True, "calibration": x, "task": "regression", "bits": 2}
    with pytest.raises(bcdl.WorseError, match=r"Loosen bits=2\. allow_worse") as error:
        bcdl.compress(net, x, **options)
    with pytest.warns(UserWarning, match="much worse"):
        accepted = bcdl.compress(net, x, allow_worse=True, **options)
    assert accepted.content == error.value.model.content
    accepted.save(tmp_path / "net.bcdl")
    loaded = bcdl.load(tmp_path / "net.bcdl").check
    assert (loaded.verdict, loaded.data) == ("worse", "inputs held out of calibration")
    assert loaded.file_error == pytest.approx(accepted.check.file_error, rel=1e-3)


def test_without_a_budget_the_file_gets_as_fine_as_it_must():
    """The difference of two large and nearly equal units needs many bits."""
    net, x = nn.Sequential(nn.Linear(6, 2, False), nn.Linear(2, 1, False)), torch.randn(256, 6)
    net[0].weight.data = torch.randn(6) + 0.003 * torch.randn(2, 6)
    net[1].weight.data = torch.tensor([[1.0, -1]])
    for given in ({"calibration": x}, {"val_data": (x, net(x).detach())}):
        small = bcdl.compress(net, x, weights_only=True, task="regression", **given)
        assert (small.check.verdict, small.check.file_error < 1) == ("close", True)


@pytest.mark.parametrize(
    ("validates", "says"), [(False, "may have been trained"), (True, "validation")]
)
def test_the_check_says_what_its_examples_were(validates, says):
    net, x = mlp(), torch.randn(100, 6)
    data = x, net(x).detach()
    options = {"data": data, "val_data": data if validates else None, "tune": NONE}
    said = str(bcdl.compress(net, x, weights_only=True, **options).check)
    assert says in said
    assert "held" not in said


def test_a_users_metric_gives_the_verdict():
    net, x = mlp(), torch.randn(256, 6)
    y = net(x).detach() + 0.02 * torch.randn(256, 3)

    def largest_miss(outputs, targets):
        return (outputs - targets).abs().max()

    options = {"weights_only": True, "val_data": (x, y), "metric": largest_miss, "bits": 2}
    with pytest.raises(bcdl.WorseError, match="your metric goes from"):
        bcdl.compress(net, x, **options)
    assert bcdl.compress(net, x, max_error_increase=9, **options).check.verdict == "close"

"""Fine-tuning that follows a model which has no posterior."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from piped import run
from torch import nn

import bcdl
from bcdl.compression.data import Data
from bcdl.compression.finetune import objective
from bcdl.compression.finetune.integers import TrainableIntegers
from bcdl.compression.finetune.polish import _Layer
from bcdl.compression.settings import Tuning
from bcdl.data.given import spooled
from bcdl.graph.steps import snap
from bcdl.graph.weights import Weights

SHORT = Tuning(epochs=3, batch_size=32)
READ = 12  # of the table's 20 rows


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix, self.head = nn.Embedding(20, 16), nn.Linear(16, 16), nn.Linear(16, 3)

    def forward(self, tokens):
        return {"logits": 8 * self.head(self.mix(self.table(tokens)).relu().mean(1))}


def outcome_of(model, batches, example, checkpoint=None, **settings):
    any_shape = settings.get("weights_only", False)
    inputs = spooled("calibration", batches, example, model, labelled=False, any_shape=any_shape)
    return run(model, example, Data(*inputs.hold_out(0.2)), checkpoint=checkpoint, **settings)


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    layers = nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)
    net = nn.Sequential(*layers, nn.LogSoftmax(1)).eval()
    for layer in layers[::2]:
        nn.init.kaiming_normal_(layer.weight)
    return net


@pytest.fixture(scope="module")
def compress(net):
    x = torch.randn(1200, 12, generator=torch.Generator().manual_seed(0))
    return lambda **settings: outcome_of(net, x, x[:2], **settings)


def integers(outcome, name):
    return [weights.values for weights in outcome.files[name].decoded.weights.values()]


def divergence(net, file):
    x = torch.randn(4000, 12, generator=torch.Generator().manual_seed(1))
    ours, theirs = torch.tensor(file.predict(x.numpy())), net(x).detach()
    return F.kl_div(ours, theirs, reduction="batchmean", log_target=True).item()


def test_a_short_run_keeps_the_integers_and_comes_closer(net, compress):
    outcome = compress(max_bytes=500, tune=SHORT)
    assert outcome.chosen == "tuned"
    assert outcome.file.nbytes <= 500
    for before, after in zip(*(integers(outcome, n) for n in ("calibrated", "tuned")), strict=True):
        np.testing.assert_array_equal(after, before)
    calibrated = outcome.files["calibrated"].file
    assert divergence(net, outcome.file) < divergence(net, calibrated)


def test_a_given_rate_retrains_them_within_a_fixed_width(compress):
    outcome = compress(bits=2, max_bytes=450, tune=Tuning(epochs=4, batch_size=32, lr=0.1))
    before, after = (integers(outcome, name) for name in ("calibrated", "tuned"))
    assert not all(map(np.array_equal, before, after))
    assert max(np.abs(values).max() for values in after) == 1


def test_retraining_that_does_harm_gives_way(net, compress):
    outcome = compress(max_bytes=500, tune=Tuning(epochs=1, lr=30))
    assert outcome.chosen == "calibrated"


@pytest.mark.parametrize("lr", [None, 0.03], ids=["polished", "retrained"])
def test_rows_that_are_never_read_are_kept(lr):
    model, batches = Reader(), [torch.randint(READ, (64, length)) for length in (3, 5, 8)]
    options = Tuning(epochs=3, batch_size=16, lr=lr)
    outcome = outcome_of(model, batches, batches[0], weights_only=True, bits=5, tune=options)
    tuned = outcome.files["tuned"].file.load_into(Reader())
    before, after = (each.table.weight[READ:] for each in (model, tuned))
    assert (after - before).norm() < 0.1 * before.norm()


def test_a_fixed_layer_computes_with_the_steps_that_are_stored():
    values = np.random.default_rng(0).integers(-3, 4, (50, 7)).astype(np.float32)
    layer = _Layer(Weights(values, np.full(50, 0.25, np.float32), np.zeros(0), 1.0))
    layer.gain.data.normal_()
    stored = values * snap(layer.weights().step)[:, None]
    np.testing.assert_array_equal(layer()[0].detach(), stored)


def test_polishing_resumes_to_the_same_bytes(compress, tmp_path, monkeypatch):
    save, path = bcdl.training.checkpoint.save, tmp_path / "tuning.pt"

    def save_and_stop(path, state):
        save(path, state)
        if state["runs"][0]["round"] == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(bcdl.training.checkpoint, "save", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            compress(checkpoint=path, bits=2, tune=SHORT)
    resumed, whole = (compress(checkpoint=each, bits=2, tune=SHORT) for each in (path, None))
    assert resumed.files["tuned"].file.content == whole.files["tuned"].file.content


@pytest.mark.parametrize(("share", "rounded"), [(0, 1), (0.3, 3), (1, 10)])
def test_a_share_of_the_rounds_and_always_the_last_is_rounded(
    compress, monkeypatch, share, rounded
):
    hard, begin = [], TrainableIntegers.__init__

    def watched(layers, network, rules, device):
        hard.append(rules.hard)
        begin(layers, network, rules, device)

    monkeypatch.setattr(TrainableIntegers, "__init__", watched)
    compress(bits=4, tune=Tuning(epochs=10, batch_size=480, lr=0.01, rounded_share=share))
    assert hard[:10] == [False] * (10 - rounded) + [True] * rounded
    with pytest.raises(bcdl.BcdlError, match="rounded_share must be from 0 to 1"):
        Tuning(rounded_share=30)


@pytest.mark.parametrize(
    ("epochs", "distill", "rate"),
    [(10, 0, 0.21), (200, 0, 0.08), (500, 0, 0.055), (2000, 0, 0.04), (2000, 1, 0.021)],
)
def test_an_unset_rate_is_the_documented_one(net, monkeypatch, epochs, distill, rate):
    class BegunError(Exception):
        pass

    def stopped(groups, device):
        raise BegunError(groups[0]["peak"])

    monkeypatch.setattr(objective, "Optimizer", stopped)
    x = torch.randn(320, 12, generator=torch.Generator().manual_seed(0))
    data, options = (x, net(x).argmax(1)), Tuning(epochs, batch_size=32, distill=distill)
    with pytest.raises(BegunError) as begun:
        bcdl.compress(net, x[:2], data=data, val_data=data, loss=F.nll_loss, step=1, tune=options)
    assert begun.value.args[0] == pytest.approx(rate)

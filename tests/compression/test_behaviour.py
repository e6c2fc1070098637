"""A file keeps what its model did, for each class and output, whatever loss it was trained with."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bcdl
from bcdl.data import spool

pytestmark = pytest.mark.filterwarnings("ignore:The plain file is kept")


def trained(outputs, x, loss, *ending, steps=120):
    net = nn.Sequential(nn.Linear(x.shape[1], 16), nn.ReLU(), nn.Linear(16, outputs), *ending)
    optimiser = torch.optim.Adam(net.parameters(), 0.02, weight_decay=1e-3)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(net(x)).backward()
        optimiser.step()
    return net.requires_grad_(False)


def compressed(net, x, y, **options):
    """The file, and its outputs on the half of the examples that it has not seen."""
    half = len(x) // 2
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Even uncompressed")
        small = bcdl.compress(net, x[:1], data=(x[:half], y[:half]), **options)
    assert small.check.verdict == "close"
    return small, torch.from_numpy(small.predict(x[half:])), net(x[half:]), y[half:]


@pytest.fixture
def x():
    return torch.randn(2000, 6)


@pytest.mark.parametrize(
    ("labels", "ending", "loss", "task", "edge"),
    [
        (1, [], F.binary_cross_entropy_with_logits, bcdl.Task("binary"), 0),
        (1, [nn.Sigmoid()], F.binary_cross_entropy, bcdl.Task("binary", (), True), 0.5),
        (1, [], F.mse_loss, bcdl.Task("regression"), 0.5),
        (3, [], F.binary_cross_entropy_with_logits, bcdl.Task("multilabel"), 0),
    ],
)
def test_float_labels_of_zero_and_one(x, labels, ending, loss, task, edge):
    y = (x[:, :labels] + x[:, -1:] > 0).float()
    net = trained(labels, x, lambda out: loss(out, y), *ending)
    small, ours, _, truth = compressed(net, x, y)
    assert small.task == task
    assert ((ours > edge) == truth).float().mean() > 0.96


def test_classes_in_any_form_give_the_same_file(x):
    y = x[:, :3].argmax(1)
    net = trained(3, x, lambda out: F.cross_entropy(out, y))
    forms = [y, y.float(), y[:, None], F.one_hot(y), F.one_hot(y).float()]
    untuned = {"tune": bcdl.Tuning(epochs=0), "step": 2}
    assert len({compressed(net, x, form, **untuned)[0].content for form in forms}) == 1


@pytest.mark.parametrize("options", [{}, {"max_error_increase": 1}, {"max_bytes": 90}])
def test_a_rare_class_keeps_its_recall(options):
    y = (torch.rand(8000) < 0.03).long()
    x = torch.randn(8000, 6) + 1.5 * y[:, None] * (torch.arange(6) < 3)
    net = trained(2, x, lambda out: F.cross_entropy(out, y, torch.tensor([1.0, 30])), steps=60)
    _, ours, theirs, truth = compressed(net, x, y, **options)
    for k in (0, 1):
        before, after = ((out[truth == k].argmax(1) == k).float().mean() for out in (theirs, ours))
        assert after > before - 0.07 > 0.75


def test_a_quantile_stays_a_quantile(x):
    y = x[:, :1] + torch.randn(len(x), 1)
    net = trained(1, x, lambda out: torch.maximum(0.9 * (y - out), 0.1 * (out - y)).mean())
    _, ours, _, truth = compressed(net, x, y)
    assert (truth < ours).float().mean().item() == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("with_data", [False, True])
@pytest.mark.filterwarnings("ignore:Unchecked")
def test_outputs_of_very_different_scales(x, weights_only, with_data):
    unit, scales = x[:, :2] - x[:, 2:4], torch.tensor([1e4, 1e-3])
    net = trained(2, x, lambda out: F.mse_loss(out, unit), steps=60)
    net[2].weight *= scales[:, None]
    net[2].bias *= scales
    expected, data = net(x), (x, unit * scales) if with_data else None
    small = bcdl.compress(net, x[:1], data=data, weights_only=weights_only)
    ours = small.load_into(net)(x) if weights_only else torch.from_numpy(small.predict(x))
    assert ((ours - expected).square().mean(0) < 0.01 * expected.var(0)).all()


class TwoWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(6, 16), nn.Linear(2, 16)
        self.classes, self.values = nn.Linear(16, 3), nn.Linear(16, 2)

    def forward(self, a, b):
        hidden = (self.left(a) + self.right(b)).tanh()
        return 10 * self.classes(hidden), self.values(hidden)


@pytest.mark.parametrize("by_keyword", [False, True])
def test_several_inputs_and_an_output_that_is_not_judged(x, by_keyword):
    net, b = TwoWays().requires_grad_(False), torch.randn(len(x), 2)
    logits, values = net(x, b)
    inputs = {"b": b, "a": x} if by_keyword else (x, b)
    small = bcdl.compress(net, inputs, data=(inputs, logits.argmax(1)))
    ours = small.predict(a=x, b=b) if by_keyword else small.predict(x, b)
    assert np.mean(ours[0].argmax(1) == logits.argmax(1).numpy()) > 0.96
    assert (np.square(ours[1] - values.numpy()).mean(0) < 0.02 * values.var(0).numpy()).all()


def test_a_users_metric_sets_the_budget(x):
    y = x[:, :1] * x[:, 1:2]
    net = trained(1, x, lambda out: F.mse_loss(out, y))

    def worst_miss(outputs, targets):
        return (outputs - targets).abs().max()

    options = {"val_data": (x, y), "metric": worst_miss}
    tight, loose = (
        bcdl.compress(net, x[:1], max_error_increase=most, **options) for most in (0.01, 0.3)
    )
    assert loose.nbytes < tight.nbytes
    assert worst_miss(torch.from_numpy(loose.predict(x)), y) <= worst_miss(net(x), y) + 0.3001


def test_targets_that_could_be_either_ask_for_the_task(x):
    chances = (3 * x[:, :1]).sigmoid()
    net = trained(1, x, lambda out: F.binary_cross_entropy_with_logits(out, chances))
    with pytest.raises(bcdl.BcdlError, match="task="):
        bcdl.compress(net, x[:1], data=(x, chances))
    assert compressed(net, x, chances, task="binary")[0].task.kind == "binary"


@pytest.mark.parametrize("count", [12, 40])
def test_little_data_does_no_harm(x, count):
    y = x.argmax(1)
    net = trained(6, x, lambda out: F.cross_entropy(out, y))
    small = bcdl.compress(net, x[:1], data=(x[:count], y[:count]))
    assert np.mean(small.predict(x).argmax(1) == net(x).argmax(1).numpy()) > 0.95


def test_what_cannot_be_checked_is_said(x):
    with pytest.warns(UserWarning, match="Unchecked"):
        assert bcdl.compress(nn.Linear(6, 2), x).check.verdict == "unchecked"


def test_a_file_warns_of_inputs_on_another_scale(x):
    small = bcdl.compress(nn.Linear(6, 2), x[:1], calibration=50 + x[:64])
    with pytest.warns(UserWarning, match="These inputs run from"):
        small.predict(x)


def test_a_loader_waits_on_disk(x, monkeypatch):
    net, options = nn.Linear(6, 3), {"tune": bcdl.Tuning(epochs=1)}
    y = net(x).argmax(1)
    expected = bcdl.compress(net, x[:1], data=(x, y), **options).content
    monkeypatch.setattr(spool, "_IN_MEMORY_BYTES", 1000)
    once = iter(DataLoader(TensorDataset(x, y), 70))
    assert bcdl.compress(net, x[:1], data=once, **options).content == expected

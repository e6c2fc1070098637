"""Training on the live units alone, against the full net with its dead units zeroed."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bcdl.capture.lower import lower
from bcdl.methods import gaussian, scale_mixture
from bcdl.methods.convert import convert, kl, noisy_layers
from bcdl.training.narrow import live_units, narrowed

pytestmark = [
    pytest.mark.parametrize("method", ["bayes_compression", "bayes_horseshoe", "sparse_vd"]),
    pytest.mark.parametrize("kind", ["dense", "conv", "channels_last"]),
]


def mask(text):
    return np.array([mark == "x" for mark in text])


UNITS = {"0": (mask("x.xx.x."), mask("x.x")), "2": (mask("xxxx"), mask("x.xx.x."))}


@pytest.fixture
def case(method, kind, device):
    if kind == "dense":
        net, x = nn.Sequential(nn.Linear(3, 7), nn.ReLU(), nn.Linear(7, 4)), torch.randn(5, 3)
    else:
        net = nn.Sequential(nn.Conv2d(3, 7, (2, 5)), nn.ReLU(), nn.Conv2d(7, 4, 2))
        x = torch.randn(5, 3, 4, 8)
    if kind == "channels_last":
        x = x.to(memory_format=torch.channels_last)
    model = convert(net, method).to(device).double()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1, fused=True)
    x = x.to(device).double()
    train_once(model, optimizer, x)
    return model, optimizer, x


def train_once(model, optimizer, x):
    optimizer.zero_grad()
    (model(x).square().mean() + kl(model) / 100).backward()
    optimizer.step()
    optimizer.zero_grad()


def live_part(name, tensor):
    rows, columns = UNITS[name.split(".")[0]]
    live = torch.ones_like(tensor, dtype=torch.bool)
    if len(tensor) == len(rows):
        live[~rows] = False
    if tensor.dim() > 1:
        live[:, ~columns] = False
    return live


def test_live_units_get_the_full_nets_loss_and_gradients(case, monkeypatch):
    model, optimizer, x = case

    def noise_by_example(like):  # the same whichever units are there
        return (
            torch.linspace(-1, 1, len(like)).to(like).expand_as(like.movedim(0, -1)).movedim(-1, 0)
        )

    monkeypatch.setattr(gaussian, "noise_like", noise_by_example)
    monkeypatch.setattr(scale_mixture, "noise_like", noise_by_example)
    full = copy.deepcopy(model)
    shape = (-1, *[1] * (x.dim() - 2))
    hidden, read = (torch.from_numpy(units).to(x).view(shape) for units in UNITS["0"])
    expected = full[2](F.relu(full[0](x * read)) * hidden)
    expected.square().sum().backward()

    with narrowed(model, optimizer, UNITS):
        assert model[0].weight.shape[:2] == (4, 2)
        y = model(x)
        y.square().sum().backward()
        torch.testing.assert_close(y, expected)
        for name, whole in full.named_parameters():
            gradient = model.get_parameter(name).grad.flatten()
            torch.testing.assert_close(gradient, whole.grad[live_part(name, whole)])


def test_shapes_and_moments_come_back_with_only_live_entries_trained(case):
    model, optimizer, x = case
    before, old = copy.deepcopy((model, optimizer))
    with narrowed(model, optimizer, UNITS):
        train_once(model, optimizer, x)
        inside, new = copy.deepcopy((model, optimizer))
    for name, parameter in model.named_parameters():
        live = live_part(name, parameter)
        trained, untouched = inside.get_parameter(name), before.get_parameter(name)
        assert parameter.shape == untouched.shape
        assert torch.equal(parameter[live], trained.flatten())
        dead = 0 * untouched if name.endswith(("weight", "bias")) else untouched
        assert torch.equal(parameter[~live], dead[~live])
        for key in ("exp_avg", "exp_avg_sq"):
            moment = optimizer.state[parameter][key]
            assert torch.equal(moment[live], new.state[trained][key].flatten())
            assert torch.equal(moment[~live], old.state[untouched][key][~live])
    train_once(model, optimizer, x)


def test_a_pruned_group_is_set_aside(case, method):
    model, optimizer, x = case
    model.float()
    first, second = noisy_layers(model).values()
    with torch.no_grad():
        if method == "sparse_vd":
            first.log_var.fill_(-40)
            second.log_var.fill_(-40)
            second.log_var[:, 1] = 20
        else:
            owner = first if first.by_outputs else second
            group = owner.scale if method == "bayes_compression" else owner.scale_a.mean
            group[..., 1] = 0 if method == "bayes_compression" else -30
    with narrowed(model, optimizer, live_units(lower(model, x.float().contiguous()), model)):
        assert len(first.weight) == 6
        assert first.live[0].tolist() == [0, 2, 3, 4, 5, 6]


def test_units_are_found_whatever_axes_come_before_them(case, kind, monkeypatch):
    model, optimizer, x = case
    monkeypatch.setattr(gaussian, "noise_like", torch.zeros_like)
    monkeypatch.setattr(scale_mixture, "noise_like", torch.zeros_like)
    with narrowed(model, optimizer, UNITS):
        expected = model(x)
        torch.testing.assert_close(model(x[0]), expected[0])
        for leading in [(3,), (3, 7)] if kind == "dense" else []:
            y = model(x.expand(*leading, *x.shape).contiguous())
            torch.testing.assert_close(y, expected.expand(*leading, *expected.shape))

import copy
from dataclasses import replace
from functools import partial
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bcdl.capture.lower import lower
from bcdl.data.examples import Examples
from bcdl.errors import BcdlError
from bcdl.methods.convert import convert, kl
from bcdl.training import checkpoint
from bcdl.training.elbo import fit
from bcdl.training.narrow import live_units
from bcdl.training.recipe import Recipe


class Convolutional(nn.Module):
    def __init__(self, flatten=torch.flatten):
        super().__init__()
        self.conv, self.dense, self.flatten = nn.Conv2d(1, 4, 3), nn.Linear(16, 2), flatten

    def forward(self, x):
        return self.dense(self.flatten(F.relu(F.max_pool2d(self.conv(x), 2)), 1))


def dense():
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.ReLU(), nn.Linear(8, 2))


def examples(count, device="cpu"):
    x = torch.randn(count, 1, 6, 6)
    return Examples.whole(x, (x[:, 0, :3, :3].sum((1, 2)) > 0).long()).to(torch.device(device))


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("net", [dense, Convolutional])
def test_resuming_equals_an_uninterrupted_run_bit_for_bit(net, tmp_path):
    data, start = examples(100), convert(net())
    program = lower(start, data.inputs)
    recipe = Recipe(5, batch_size=8, lr=0.02, variance_lr=0.4, scale_lr=0.1, kl_weight=0.2)

    def run(name, epochs):
        model = copy.deepcopy(start)
        live = partial(live_units, program, model)
        torch.seed()  # nothing may depend on the random numbers drawn before
        history = fit(model, data, data, recipe, checkpoint=tmp_path / name, live_units=live)
        return [replace(epoch, seconds=0) for epoch in islice(history, epochs)]

    whole = run("whole.pt", 5)
    assert sum(whole[2].units.values()) < sum(whole[0].units.values()), "nothing was pruned"
    run("parts.pt", 1)
    run("parts.pt", 3)
    assert run("parts.pt", 5) == whole
    for key in ("model", "moments"):
        assert_identical(*(checkpoint.load(tmp_path / n)[key] for n in ("whole.pt", "parts.pt")))


@pytest.mark.parametrize(("batch_size", "size"), [(32, 1024), (512, 1024), (32, 100)])
def test_the_kl_is_divided_by_the_true_training_size(batch_size, size, device):
    train = examples(1024, device).subset(slice(0, size))
    train.inputs.zero_()  # so the first layer's weights learn from the KL alone
    model, gradients = convert(dense()).to(device), []
    expected, means = kl(model).item() / size, model[1].weight.detach().clone()
    model[1].weight.register_hook(lambda gradient: gradients.append(gradient.clone()))
    recipe = Recipe(1, batch_size, lr=1e-12, warmup_epochs=0, cuda_graphs=False)
    (epoch,) = fit(model, train, train, recipe)
    assert epoch.kl == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(gradients[-1] * size, means)


def test_a_non_finite_loss_names_layer_and_step_and_keeps_the_checkpoint(tmp_path, device):
    data, model, path = examples(64, device), convert(dense()).to(device), tmp_path / "saved.pt"
    epochs = fit(model, data, data, Recipe(2, batch_size=8), checkpoint=path)
    next(epochs)
    good = path.read_bytes()
    model[3].log_var.data[0, 0] = torch.nan
    with pytest.raises(BcdlError, match="step 1 of epoch 2, starting in layer 3"):
        next(epochs)
    assert path.read_bytes() == good


def test_a_last_step_that_diverges_is_not_saved(tmp_path):
    data, path = examples(8), tmp_path / "saved.pt"
    with pytest.raises(BcdlError, match="after the last step of epoch 1"):
        list(fit(convert(dense()), data, data, Recipe(1, lr=1e30), checkpoint=path))
    assert checkpoint.load(path)["history"] == []


def test_a_bad_example_is_reported_at_its_own_step_and_changes_no_weight(device):
    data, model = examples(64, device), convert(dense()).to(device)
    steps = []
    for bad in range(0, 64, 16):
        broken = replace(data, inputs=data.inputs.clone())
        broken.inputs[bad] = torch.inf
        with pytest.raises(BcdlError, match="of epoch 1, starting in layer 1") as error:
            list(fit(model, broken, data, Recipe(1, batch_size=8)))
        steps.append(str(error.value))
        assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert len(set(steps)) > 1


@pytest.mark.parametrize("views", [False, True])
def test_a_net_trains_channels_last_unless_it_calls_view(views):
    net = Convolutional(lambda x, _: x.view(len(x), -1)) if views else Convolutional()
    data, model, strides = examples(200), convert(net), []
    model.conv.register_forward_hook(lambda _, __, y: strides.append(y.stride(1)))
    *_, last = fit(model, data, data, Recipe(6, batch_size=20, lr=0.03, kl_weight=0.01))
    assert strides[-1] == (16 if views else 1)
    assert last.val_error < 25


def test_both_layouts_give_the_same_outputs_and_gradients():
    model, x = convert(Convolutional()).double(), torch.randn(5, 1, 6, 6).double()
    results = []
    for layout in (torch.contiguous_format, torch.channels_last):
        torch.manual_seed(1)
        y = model(x.to(memory_format=layout))
        results.append((y, torch.autograd.grad(y.square().sum(), [*model.parameters()])))
    torch.testing.assert_close(*results)


def test_weight_decay_spares_biases():
    data, model = examples(16), convert(dense(), "none")
    before = copy.deepcopy(model)
    list(fit(model, data, data, Recipe(1, batch_size=8, lr=1e-6, weight_decay=1e5)))
    assert model[1].weight.norm() < 0.9 * before[1].weight.norm()
    torch.testing.assert_close(model[1].bias, before[1].bias, atol=1e-5, rtol=0)

"""Models as people really write them. What is checked must be what `load_into` gives."""

import threading
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import bcdl

pytestmark = pytest.mark.filterwarnings("ignore:Unchecked", "ignore:The file is much worse")


def plain():
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))


def with_a_wrapped_forward():
    net = plain()
    net.forward = torch.autocast("cpu", enabled=False)(net.forward)
    return net


def with_renamed_tensors():
    net = plain()
    net[0] = checkpoint_wrapper(net[0])
    return net


class Closure(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = plain()
        self.steps = [lambda x: self.net(x)]

    def forward(self, x):
        return self.steps[0](x)


class Hooked(Closure):
    def __init__(self):
        super().__init__()
        self.net[2].register_forward_hook(lambda layer, x, y: setattr(self, "seen", y))

    def forward(self, x):
        self.net(x)
        return self.seen


class InPlace(Closure):
    def forward(self, x):
        return self.net(x.mul_(2))


@pytest.mark.parametrize(
    "build", [with_a_wrapped_forward, with_renamed_tensors, Closure, Hooked, InPlace]
)
def test_the_check_measures_the_loaded_model(build):
    model, x = build(), torch.randn(64, 6)
    y = model(x.clone()).detach()
    options = {"val_data": (x, y), "bits": 3, "task": "regression", "allow_worse": True}
    small = bcdl.compress(model, x[:1], weights_only=True, **options)
    misses = small.load_into(build())(x.clone()) - y
    error = 100 * (misses.square().mean(0) / y.var(0, correction=0)).mean().item()
    assert error > 1
    assert small.check.file_error == pytest.approx(error, rel=0.01)


def test_calibration_survives_a_forward_that_changes_its_input():
    model, x = InPlace(), torch.randn(64, 6)
    loaded = bcdl.compress(model, x[:1], weights_only=True, calibration=x).load_into(InPlace())
    torch.testing.assert_close(loaded(x.clone()), model(x.clone()), atol=0.1, rtol=0)


def test_a_closure_trains_the_converted_layers():
    net = Closure()
    model = bcdl.convert(net, "sparse_vd")
    model(torch.randn(4, 6)).sum().backward()
    assert all(p.grad is not None for p in model.parameters())
    assert all(p.grad is None for p in net.parameters())


def test_sparse_embeddings_are_tuned():
    model = nn.Sequential(nn.EmbeddingBag(9, 4, sparse=True), nn.Linear(4, 3))
    tokens, tune = torch.randint(9, (40, 3)), bcdl.Tuning(epochs=1)
    small = bcdl.compress(model, tokens, weights_only=True, calibration=tokens, tune=tune)
    assert small.check.verdict == "close"
    assert model[0].sparse


def test_large_offsets_keep_their_units():
    model = nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3))
    model[1].bias.data = offsets = torch.tensor([2024.3, -50000.7, 1e-9])
    small = bcdl.compress(model, torch.zeros(1, 2), weights_only=True)
    loaded = small.load_into(nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3)))
    assert ((loaded[1].bias - offsets).abs() <= 2**-11 * offsets.abs().clamp(max=1)).all()


def test_numbers_that_a_half_model_cannot_hold_are_refused():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    model[1].running_var.fill_(1e6)
    small = bcdl.compress(model, torch.zeros(1, 2), weights_only=True)
    with pytest.raises(bcdl.BcdlError, match="running_var holds numbers too large"):
        small.load_into(model.half())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_refusals_name_their_cause():
    x, locked = torch.zeros(1, 6), plain()
    locked.lock = threading.Lock()
    for model, cause in ((locked, "cannot be copied"), (torch.jit.script(plain()), "TorchScript")):
        with pytest.raises(bcdl.BcdlError, match=cause):
            bcdl.compress(model, x, weights_only=True)
    small = bcdl.compress(plain(), x, weights_only=True)
    for model, cause in ((nn.Linear, "already built"), (bcdl.convert(plain()), "plain model")):
        with pytest.raises(bcdl.BcdlError, match=cause):
            small.load_into(model)


def test_predict_takes_any_tensor_and_says_what_is_built_in():
    class Scaled(nn.Linear):
        def forward(self, x, mask=None, scale=1.0):
            return scale * super().forward(x)

    model, x = Scaled(6, 3), torch.randn(4, 6).bfloat16()
    small = bcdl.compress(model, (x, None, 2.0), bits=16)
    outputs = torch.from_numpy(small.predict(x.requires_grad_(), None))
    torch.testing.assert_close(outputs, model(x.float(), None, 2.0), atol=1e-3, rtol=0)
    with pytest.raises(bcdl.BcdlError, match="built into the file"):
        small.predict(x, None, 5.0)


class Pair(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor


@dataclass
class Answer:
    logits: torch.Tensor


def test_named_tuples_and_dataclasses_keep_their_fields():
    class Compares(Closure):
        def forward(self, pair):
            return Answer(self.net(pair.left - pair.right))

    model, pairs = Compares(), [(Pair(*torch.randn(2, 32, 6)),) for _ in range(4)]
    small = bcdl.compress(model, pairs[0], weights_only=True, calibration=pairs)
    outputs = small.load_into(Compares())(*pairs[0]).logits
    torch.testing.assert_close(outputs, model(*pairs[0]).logits, atol=0.1, rtol=0)

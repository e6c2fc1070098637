"""Tuning with BatchNorm behind the hidden layers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from piped import KNOWS_LOSS, run
from torch import nn

import bcdl
from bcdl.capture.lower import lower
from bcdl.compression.data import Data
from bcdl.compression.finetune.integers import Rules, TrainableIntegers
from bcdl.compression.finetune.norms import Norms, with_row_steps
from bcdl.compression.network.graph import GraphNetwork
from bcdl.data.examples import Examples
from bcdl.graph.limits import MAX_MAGNITUDE
from bcdl.graph.weights import Weights
from bcdl.nets.separable import separable
from bcdl.training import checkpoint as checkpoints

CPU = torch.device("cpu")
X = torch.randn(64, 4, 6, 6, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def network():
    """Whole numbers, in a conv, a hidden dense layer and a head. The conv has an empty row."""
    layers = nn.Conv2d(4, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(48, 5), nn.Tanh()
    graph, random = (
        GraphNetwork(lower(nn.Sequential(*layers, nn.Linear(5, 2)), X[:1])),
        np.random.default_rng(0),
    )
    weights = {}
    for key, old in graph.weights.items():
        values, bias = (np.float32(random.integers(-3, 4, t.shape)) for t in (old.values, old.bias))
        values[0] *= values.ndim < 4
        weights[key] = Weights(values, np.float32([1 / 16]), bias / 4, 1 / 4)
    return with_row_steps(graph.with_weights(weights))


def norms_of(network):
    examples = Examples.whole(X, torch.zeros(len(X)))
    return Norms(network.runner(CPU), network, examples, 8, MAX_MAGNITUDE)


def test_the_norms_start_as_the_identity_and_spare_the_head(network):
    norms = norms_of(network)
    assert norms.keys == list(network.weights)[:2]
    with norms.applied():
        torch.testing.assert_close(norms.runner(X), network.runner(CPU)(X), atol=1e-3, rtol=0)
        assert not torch.allclose(*norms.runner(2 * X), *network.runner(CPU)(2 * X), atol=0.05)


def test_folding_gives_what_batch_norm_gives(network):
    norms, (conv, dense, _) = norms_of(network), network.weights.values()
    for change in norms.changes.values():
        nn.init.uniform_(change, -0.5, 0.5)
    moved = {
        key: replace(w, values=w.values + np.sign(w.values)) for key, w in network.weights.items()
    }

    def tensors(weights):
        return torch.tensor(weights.real), torch.tensor(weights.bias)

    def normed(y, before, change):
        axes = [0, *range(2, y.dim())]
        spread, mean = torch.std_mean(before, axes, correction=0)
        gain, shift = spread * change[0].exp(), mean + spread * change[1]
        return F.batch_norm(y, None, None, gain, shift, training=True)

    (new_conv, new_dense, new_head), changes = moved.values(), list(norms.changes.values())
    first = F.conv2d(X, *tensors(conv))
    second = F.linear(first.relu().flatten(1), *tensors(dense))
    y = normed(F.conv2d(X, *tensors(new_conv)), first, changes[0]).relu().flatten(1)
    y = normed(F.linear(y, *tensors(new_dense)), second, changes[1]).tanh()
    folded = network.with_weights(norms.folded(moved, storable=False)).runner(CPU)
    torch.testing.assert_close(*folded(X), F.linear(y, *tensors(new_head)), atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def task():
    torch.manual_seed(0)
    y = torch.arange(512) % 4
    x = torch.randn(4, 3, 1, 1)[y] + torch.randn(512, 3, 4, 4)
    net = separable((3, 4, 4), 4, widths=[40], blocks=[1])
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    for _ in range(30):
        optimizer.zero_grad()
        F.cross_entropy(net(x[:128]), y[:128]).backward()
        optimizer.step()
    return net.eval(), Examples.whole(x, y)


def tuned(task, checkpoint=None, precision="float32", **settings):
    net, examples = task
    tune = bcdl.Tuning(1, 16, rate_weight=0.02, normalise=True, precision=precision)
    data = Data(examples.subset(slice(256)), examples.subset(slice(256, None)))
    settings = {"step": 4, "tune": tune, "checkpoint": checkpoint, **settings}
    return run(net, examples.inputs[:1], data, KNOWS_LOSS, **settings).files["tuned"].file


def test_a_net_meets_its_budget_with_new_gains_and_resumes(task, tmp_path, monkeypatch):
    folds, fold, save = [], Norms.folded, checkpoints.save

    def watched(norms, weights, storable):
        folds.append(min(change.abs().max() for change in norms.changes.values()))
        return fold(norms, weights, storable)

    def save_and_stop(path, state):
        save(path, state)
        if len(folds) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Norms, "folded", watched)
        patch.setattr(checkpoints, "save", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            tuned(task, tmp_path / "tuning.pt", max_bytes=1000)
    assert min(folds) > 0
    small, whole = (tuned(task, path, max_bytes=1000) for path in (tmp_path / "tuning.pt", None))
    assert small.content == whole.content
    assert small.nbytes <= 1000
    x, y = task[1].batch(slice(256, None))
    assert (small.predict(x.numpy()).argmax(1) != y.numpy()).mean() < 0.1
    _, depthwise, pointwise, _ = (layer.weights for layer in small.program.layers.values())
    assert pointwise.bias.any()
    assert not depthwise.bias.any()


@pytest.mark.parametrize(
    "keys", [{"bits": 3, "step": None}, {"max_flash": 4000}, {"precision": "bfloat16"}], ids=str
)
def test_it_goes_with_other_settings(task, keys):
    file, (x, y) = tuned(task, **keys), task[1].batch(slice(256, None))
    assert (file.predict(x.numpy()).argmax(1) != y.numpy()).mean() < 0.1
    largest = max(np.abs(layer.weights.values).max() for layer in file.program.layers.values())
    assert "bits" not in keys or largest <= 3


def test_small_weights_are_hidden_from_the_norms_and_still_learn(network):
    weights = network.weights.items()
    faint = network.with_weights({key: replace(w, values=w.values / 16) for key, w in weights})
    layers = TrainableIntegers(faint, Rules(hard=False, price=0, hides_small=True), CPU)
    seen = torch.cat([weight.ravel() for weight, _ in layers().values()])
    seen.sum().backward()
    assert not seen.any()
    assert layers.q.grad[: layers.count].all()


@pytest.mark.parametrize(
    ("inputs", "keys", "batch_size", "message"),
    [
        (32, {"weights_only": True}, 8, "needs the model's graph"),
        (31, {}, 8, "This model has none"),
        (32, {}, 7, "8 examples or more"),
    ],
)
def test_what_cannot_be_normalised_is_refused(inputs, keys, batch_size, message):
    net = nn.Sequential(nn.Linear(inputs, 2), nn.ReLU(), nn.Linear(2, 2))
    x = X.flatten(1)[:, :inputs]
    tune = bcdl.Tuning(1, batch_size, normalise=True)
    with pytest.raises(bcdl.BcdlError, match=message):
        bcdl.compress(net, x[:1], calibration=x, tune=tune, **keys)

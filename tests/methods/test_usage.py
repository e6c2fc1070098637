"""Nets that call their layers out of order, read their weights, or tie them."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bcdl
from bcdl.methods.convert import convert_by, noisy_layers
from bcdl.methods.none import NoneLayer
from bcdl.methods.sparse_vd import SparseVdLayer
from bcdl.methods.usage import Usage

SCALING = ["bayes_compression", "standard_dropout"]


class Backwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.stem = nn.Conv1d(3, 2, 1), nn.Conv1d(4, 3, 1)
        self.calls = 0

    def forward(self, x, gain=1.0):
        self.calls += 1
        return self.head(self.stem(x + torch.randn(()))) * gain


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.both, self.called = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        return self.mix(x.to(self.called.weight.dtype))

    def mix(self, x):
        x = F.linear(x, self.read.weight, self.read.bias)
        return self.called(self.both(x) @ self.both.weight.T)


class BranchingReader(Reader):
    def forward(self, x):
        return self.mix(x if x.sum() > self.called.weight.shape[0] else -x)


class HiddenReader(nn.ModuleList):
    def forward(self, x):
        return self[0](F.linear(x if x.sum() > 0 else -x, self[1].weight))


def without_method(model):
    return [name for name, layer in noisy_layers(model).items() if type(layer) is NoneLayer]


X = torch.ones(2, 4, 5)


@pytest.mark.parametrize("example", [X, (X, 2.0), {"x": X, "gain": 2.0}])
def test_first_and_last_go_by_the_order_of_calls(example):
    net, state = Backwards(), torch.get_rng_state()
    model = bcdl.convert(net, "inverted_dropout", example_input=example)
    assert (model.stem.p, model.head.p) == (0.2, 0.5)
    model = bcdl.convert(net, example_input=example)
    assert (model.stem.by_outputs, model.head.by_outputs) == (True, False)
    assert (net.calls, model.calls, model.training) == (0, 0, True)
    assert torch.equal(torch.get_rng_state(), state)


def test_without_an_example_the_order_is_that_of_definition():
    model = bcdl.convert(Backwards(), "inverted_dropout")
    assert (model.stem.p, model.head.p) == (0.5, 0.2)


def test_a_checkpoint_of_standard_dropout_predicts_the_same_in_either_order():
    old = bcdl.convert(Backwards(), "standard_dropout")
    first = {k: torch.tensor(0) if "extra" in k else v for k, v in old.state_dict().items()}
    for saved, example in ((first, None), (old.state_dict(), X)):
        new = bcdl.convert(Backwards(), "standard_dropout", example_input=example)
        new.load_state_dict(saved)
        torch.testing.assert_close(*(bcdl.freeze(model).state_dict() for model in (new, old)))


def test_runs_of_version_1_spare_no_layer():
    net = Reader()
    net.read.weight = net.both.weight
    assert not without_method(convert_by(Usage.as_defined(net), net, SparseVdLayer))


def test_an_example_that_does_not_fit_is_explained():
    with pytest.raises(bcdl.BcdlError, match="cannot run on example_input"):
        bcdl.convert(Backwards(), example_input=torch.ones(2, 7, 5))


@pytest.mark.parametrize("name", SCALING)
@pytest.mark.parametrize("kind", [Reader, BranchingReader])
def test_a_layer_whose_weight_is_read_trains_without_the_method(name, kind, scatter):
    net, x = kind().eval(), torch.randn(3, 4)
    model = bcdl.convert(net, name, example_input=x)
    assert without_method(model) == ["read", "both"]
    torch.testing.assert_close(model(x), net(x))
    torch.testing.assert_close(scatter(model)(x), bcdl.freeze(model, prune=False)(x))


@pytest.mark.parametrize(
    ("net", "read", "others"),
    [
        (Reader(), "read, both", "called"),
        (HiddenReader([nn.Linear(4, 4), nn.Linear(4, 4)]), "1", "0"),
    ],
)
def test_without_an_example_a_read_is_refused_at_the_first_call(net, read, others):
    model, x = bcdl.convert(net), torch.randn(3, 4)
    for each in (model, model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with pytest.raises(bcdl.BcdlError, match=f"weights of {read} directly.*example_input"):
            each(x)
    assert bcdl.convert(net, layers=others)(x).shape == (3, 4)


def test_the_first_call_is_like_any_other():
    class Consuming(Backwards):
        def forward(self, x, cache):
            cache.append(x.mul_(2))
            return super().forward(x)

    model, seen = bcdl.convert(Consuming()), []
    assert not bcdl.freeze(model)._forward_pre_hooks
    for _ in range(2):
        torch.manual_seed(0)
        seen.append(model(X.clone().requires_grad_() * 1, cache=(cache := [])))
        assert len(cache) == 1
    assert torch.equal(*seen)
    assert (model.calls, model._forward_pre_hooks) == (2, {})


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", SCALING)
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("shown", [False, True])
@torch.no_grad()
def test_an_encoders_fused_paths_give_what_the_frozen_model_gives(name, padded, shown, scatter):
    net = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    x, mask = torch.randn(2, 4, 8), torch.arange(4) >= torch.tensor([[4], [2]])
    inputs = {"src": x, "src_key_padding_mask": mask if padded else None}
    model = scatter(bcdl.convert(net, name, example_input=inputs if shown else None)).eval()
    assert not without_method(model)
    torch.testing.assert_close(model(**inputs), bcdl.freeze(model, prune=False)(**inputs))


def test_tied_weights_stay_tied(method, scatter):
    def tied():
        net = nn.Sequential(nn.Embedding(5, 4), nn.Conv1d(3, 3, 1), nn.Linear(4, 5))
        net[2].weight = net[0].weight
        return net

    model, x = scatter(bcdl.convert(tied(), method)).eval(), torch.randint(5, (2, 3))
    plain, own = bcdl.freeze(model, prune=False), tied()
    assert plain[2].weight is plain[0].weight
    own.load_state_dict(plain.state_dict())
    torch.testing.assert_close(own(x), model(x))


def test_a_net_with_nothing_left_for_the_method_is_refused():
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    net[1].weight = net[0].weight
    with pytest.raises(bcdl.BcdlError, match="Every layer to convert has tied"):
        bcdl.convert(net)

"""Groups are found by watching, and proved by running."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import zoo
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from bcdl.capture.calls import outputs_for
from bcdl.groups.families import structure_of
from bcdl.groups.narrowing import narrow
from bcdl.groups.proof import Proof, masked


def found(model, batch):
    """Those that can be narrowed, those that cannot, and the proof."""
    run = partial(outputs_for, model.eval(), batch)
    families = structure_of(model, run).families
    proof = Proof(model, families, run)
    return list(proof.counts), [each for each in families if each not in proof.counts], proof


def shapes(families):
    return sorted((len(family), family.width) for family in families)


@pytest.mark.parametrize(
    ("make", "removable", "left"),
    [
        (zoo.bert, [(4, 8), (4, 8), (32, 1), (48, 1), (48, 1)], []),
        (zoo.distilbert, [(4, 8), (4, 8), (32, 1), (48, 1), (48, 1)], []),
        (zoo.gpt2, [(4, 8), (4, 8), (48, 1), (48, 1)], []),
        (zoo.llama, [(2, 16), (2, 16), (48, 1), (48, 1)], []),  # a key with its two queries
        # A stack's layers share one table of position biases, and so go head by head together.
        (zoo.t5, [(4, 8), (4, 8), *[(48, 1)] * 4], [(4, 8), (4, 8)]),
        (zoo.whisper, [(4, 8), (4, 8), (4, 8), (32, 1), (48, 1), (48, 1)], []),
        (zoo.vit, [(4, 8), (4, 8), (48, 1), (48, 1)], []),
        (zoo.encoder, [(96, 1), (96, 1)], [(2, 8), (2, 8)]),
    ],
)
def test_the_groups_of_transformers(make, removable, left):
    assert [shapes(each) for each in found(*zoo.built(make))[:2]] == [removable, left]


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 12, 3, padding=1), nn.GroupNorm(3, 12)
        self.left, self.right = nn.Conv2d(12, 5, 1), nn.Conv2d(12, 8, 1)
        self.grouped, self.up = nn.Conv2d(8, 12, 1, groups=4), nn.ConvTranspose2d(17, 6, 2, 2)
        self.gated, self.head = nn.Linear(6 * 4, 14), nn.Linear(7, 2)

    def forward(self, x):
        x = self.norm(self.stem(x)).relu_()
        x = self.up(torch.cat([self.left(x), self.grouped(self.right(x))], 1))
        return self.head(F.glu(self.gated(F.adaptive_max_pool2d(x, 2).flatten(1))))


def awkward(count):
    return Awkward(), torch.randn(count, 3, 4, 4)


def test_norms_joins_grouped_filters_and_gates():
    removable, left, _ = found(*zoo.built(awkward))
    assert (shapes(removable), left) == ([(3, 4), (4, 3), (5, 1), (6, 1), (7, 1)], [])


@pytest.mark.parametrize("make", [*zoo.MODELS, awkward])
@torch.no_grad()
def test_narrowed_equals_masked_on_other_inputs_and_can_be_undone(make):
    model, batch = zoo.built(make)
    families, _, proof = found(model, batch)
    other = zoo.built(make, 3, seed=1)[1]
    removal = {each: torch.randperm(len(each))[: len(each) // 2].tolist() for each in families}
    before, description = outputs_for(model, other)[0], repr(model)
    with masked(model, removal):
        expected = outputs_for(model, other)[0]
    size = sum(p.numel() for p in model.parameters())
    with narrow(model, proof.widths(removal)):
        assert sum(p.numel() for p in model.parameters()) < 0.8 * size
        torch.testing.assert_close(outputs_for(model, other)[0], expected, atol=1e-4, rtol=1e-4)
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                assert layer.weight.shape == (layer.out_features, layer.in_features)
    assert not torch.allclose(before, expected, atol=1e-3)
    assert torch.equal(outputs_for(model, other)[0], before)
    assert repr(model) == description


@pytest.mark.parametrize("make", [zoo.timm_cnn, awkward])
def test_multiply_adds_are_those_that_torch_counts(make):
    model, batch = zoo.built(make)
    with FlopCounterMode(display=False) as counter:
        model(batch)
    macs = structure_of(model, partial(model, batch)).macs
    assert 2 * sum(macs.values()) == counter.get_total_flops()


def test_recurrent_layers_count():
    lstm = nn.LSTM(3, 5, batch_first=True)
    macs = structure_of(lstm, partial(lstm, torch.randn(2, 7, 3))).macs
    assert sum(macs.values()) == 2 * 7 * 4 * 5 * (3 + 5)


@pytest.mark.slow
def test_routed_experts_count():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 50}
    model = zoo.hugging_face("MixtralModel", "MixtralConfig", num_attention_heads=8, **sizes).eval()
    macs = structure_of(model, partial(model, torch.randint(50, (2, 7)))).macs
    assert sum(n for name, n in macs.items() if "experts" in str(name)) == 14 * 2 * 3 * 32 * 48


class Between(nn.Module):
    def __init__(self, op):
        super().__init__()
        self.a, self.op, self.b = nn.Linear(4, 8), op, nn.Linear(8, 2)

    def forward(self, x):
        return self.b(self.op(self.a(x)))


@pytest.mark.parametrize(
    "op",
    [
        nn.LayerNorm(8),
        nn.Softmax(1),
        lambda x: x.cumsum(1),
        lambda x: x * torch.arange(8),
        lambda x: x.view(-1, 8),
        lambda x: x / x.shape[1],  # this one runs at any width, and gives other numbers
        lambda x: torch.fft.fft(x).real,
    ],
)
def test_units_that_depend_on_one_another_or_on_their_count_stay(op):
    assert not found(Between(op), torch.randn(2, 4))[0]

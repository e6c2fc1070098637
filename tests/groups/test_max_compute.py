"""`max_compute` and the posterior's own route, from the call to a stock model."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import zoo
from command_line import succeed
from safetensors.torch import load_file
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import bcdl
from bcdl.capture.calls import first_two, outputs_for
from bcdl.capture.loading import load_into
from bcdl.codec.widths import Widths, at_full_width
from bcdl.methods.convert import noisy_layers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def small_of(make):
    model, batch = zoo.built(make, 32)
    options = {"weights_only": True, "max_compute": 0.6, "bits": 8, "allow_worse": True}
    return bcdl.compress(model, first_two(batch), calibration=[batch], **options), batch


@pytest.mark.parametrize(
    "make", [m if m is zoo.gpt2 else pytest.param(m, marks=pytest.mark.slow) for m in zoo.MODELS]
)
@torch.no_grad()
def test_a_stock_model_narrows_reloads_and_generates(make):
    small, batch = small_of(make)
    stock, padded = zoo.built(make, seed=1)[0], zoo.built(make, seed=2)[0]
    narrow = bcdl.CompressedModel(small.content).load_into(stock)
    load_into(at_full_width(small.state), padded)
    assert sum(map(torch.numel, narrow.parameters())) < sum(map(torch.numel, padded.parameters()))
    expected = outputs_for(padded, batch)[0]
    torch.testing.assert_close(outputs_for(narrow, batch)[0], expected, atol=1e-3, rtol=1e-3)
    small.load_into(narrow)  # once more
    torch.testing.assert_close(outputs_for(narrow, batch)[0], expected, atol=1e-3, rtol=1e-3)
    if getattr(narrow, "can_generate", bool)():
        prompt = next(iter(first_two(batch).values()))
        tokens = (m.generate(prompt, max_new_tokens=6, num_beams=2) for m in (narrow, padded))
        assert torch.equal(*tokens)


def redundant():
    """Of each layer's 32 units, 16 repeat the others, at a larger size."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3))
    for layer in net.requires_grad_(False)[:3:2]:
        layer.weight[16:], layer.bias[16:] = 3 * layer.weight[:16], 3 * layer.bias[:16]
    return net, torch.randn(600, 8)


@pytest.fixture(scope="module")
def halved():
    net, x = redundant()
    return bcdl.compress(net, x[:1], calibration=x, max_compute=0.35, weights_only=True)


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("budget", [{}, {"max_bytes": 900}])
def test_units_that_repeat_others_go_at_no_loss(weights_only, budget, capsys):
    net, x = redundant()
    options = {"max_compute": 0.35, "weights_only": weights_only, **budget}
    small = bcdl.compress(net, x[:1], calibration=x, **options)
    narrow = small.load_into(redundant()[0]) if weights_only else small.to_torch()
    share = flops(narrow, x) / flops(net, x)
    assert share <= 0.35
    assert small.nbytes <= budget.get("max_bytes", 900)
    assert F.mse_loss(narrow(x), net(x)) < 0.02 * net(x).var(0).mean()
    told = capsys.readouterr().err
    assert f"keeps {share:.1%} of the multiply-adds" in told
    assert "x as fast" in told


def test_tuning_needs_no_labels_and_wins_some_back():
    net, x = redundant()
    options = {"calibration": x, "max_compute": 0.15, "bits": 8, "allow_worse": True}
    tuning = bcdl.Tuning(epochs=8, batch_size=32)
    plain, tuned = (bcdl.compress(net, x[:1], tune=tune, **options) for tune in (None, tuning))
    assert tuned.macs == plain.macs
    misses = [F.mse_loss(each.to_torch()(x), net(x)) for each in (plain, tuned)]
    assert misses[1] < 0.9 * misses[0]


def test_a_budget_that_cannot_be_met_gives_the_nearest_and_names_what_is_fixed():
    model, x = zoo.built(zoo.encoder, 32)
    options = {"calibration": x, "weights_only": True, "allow_worse": True, "bits": 8}
    with pytest.raises(bcdl.BcdlError, match=r"nearest is 0\.27,.*self_attn\.out_proj"):
        bcdl.compress(model, x[:2], max_compute=0.1, **options)
    with pytest.warns(UserWarning, match=r"can be removed from .*self_attn\.out_proj"):
        bcdl.compress(model, x[:2], max_compute=0.27, **options)


@pytest.mark.parametrize(
    ("share", "message"),
    [(0, "above 0"), (50, "such as 0.5"), ("half", "number"), (0.5, "Pass data")],
)
def test_bad_shares_and_missing_data_are_named(share, message):
    net, x = redundant()
    with pytest.raises(bcdl.BcdlError, match=message):
        bcdl.compress(net, x[:1], max_compute=share)


def test_a_model_that_does_not_fit_stays_as_it_was(halved):
    net, x = redundant()
    net[4] = nn.Linear(32, 4)
    before = copy.deepcopy(net)
    with pytest.raises(bcdl.BcdlError, match=r"4\.weight"):
        halved.load_into(net)
    assert repr(net) == repr(before)
    assert torch.equal(net(x), before(x))


def test_a_model_on_the_meta_device_narrows_too(halved):
    (net, x), hollow = redundant(), redundant()[0].to("meta")
    assert torch.equal(halved.load_into(hollow)(x), halved.load_into(net)(x))


def test_inspect_shows_what_was_kept_and_safetensors_fit_the_stock_class(halved, tmp_path):
    halved.save(file := tmp_path / "m.bcdl")
    assert "16 x 16, of 32 x 32" in succeed("inspect", f"file={file}")
    succeed("export", f"file={file}", "format=safetensors", f"out={tmp_path / 'out'}")
    net, x = redundant()
    net.load_state_dict(load_file(tmp_path / "out/model.safetensors"))
    torch.testing.assert_close(net(x), halved.load_into(redundant()[0])(x))


@pytest.mark.parametrize(
    "widths", [b"[", b'{"kept":{"0.weight":["101"]}}', b'{"kept":{"x":["1"]}}']
)
def test_damaged_widths_are_refused(halved, widths):
    with pytest.raises(bcdl.FormatError, match=r"widths\.json"):
        Widths.of(replace(halved.state, attachments={"widths.json": widths}))


def test_heads_from_another_major_version_are_refused(halved):
    state = replace(halved.state, attachments={"widths.json": b'{"versions":{"transformers":"3"}}'})
    with pytest.raises(bcdl.BcdlError, match="under transformers 3"):
        load_into(state, zoo.built(zoo.gpt2)[0])


@pytest.mark.parametrize("share", [None, 0.7])
@torch.no_grad()
def test_a_narrowed_model_is_compressed_again_for_the_stock_class(halved, share):
    net, x = redundant()
    outer = nn.Sequential(halved.load_into(net))
    options = {"weights_only": True, "bits": 12, "allow_worse": True, "max_compute": share}
    again = bcdl.compress(outer, x[:1], calibration=x, **options)
    narrow, padded = again.load_into(nn.Sequential(redundant()[0])), nn.Sequential(redundant()[0])
    load_into(at_full_width(again.state), padded)
    torch.testing.assert_close(narrow(x), padded(x))
    assert flops(narrow, x) <= (share or 1) * flops(net, x)
    assert F.mse_loss(narrow(x), net(x)) < (0.3 if share else 1e-3) * net(x).var(0).mean()
    if share:
        with pytest.raises(bcdl.BcdlError, match="Another file has narrowed"):
            again.load_into(outer)


def test_two_removals_add_up():
    first = Widths(kept={"w": ["1011"]}, counts={"m.heads": (4, 3)})
    both = Widths(kept={"w": ["101", "01"]}, counts={"m.heads": (3, 2)}).after(first)
    assert both == Widths(kept={"w": ["1001", "01"]}, counts={"m.heads": (4, 2)})


class Auxiliary(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.aux = map(nn.Linear, (8, 64, 48, 64), (64, 48, 3, 3))

    def forward(self, x):
        y = self.c(self.b(z := self.a(x).relu()).relu())
        return y + self.aux(z) if self.training else y


def test_what_a_layer_that_did_not_run_may_read_stays():
    x, options = torch.randn(256, 8), {"weights_only": True, "bits": 8, "allow_worse": True}
    small = bcdl.compress(Auxiliary(), x[:2], calibration=x, max_compute=0.5, **options)
    narrow = small.load_into(Auxiliary())
    assert narrow.b.weight.shape == (16, 64)
    assert narrow.train()(x).shape == (256, 3)


def train(model, batch, steps):
    """Towards zero outputs, so that scales move."""
    optimizer = torch.optim.Adam(model.train().parameters(), 0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        (outputs_for(model, batch)[0].square().mean() + bcdl.kl(model) / 1000).backward()
        optimizer.step()
        bcdl.constrain(model)


@pytest.mark.parametrize("method", ["bayes_compression", "bayes_horseshoe"])
@pytest.mark.parametrize("given", [False, True])
def test_a_head_has_one_scale(method, given):
    net, batch = zoo.built(zoo.gpt2)
    model = bcdl.convert(net, method, example_input=batch if given else None)
    torch.testing.assert_close(outputs_for(model.eval(), batch), outputs_for(net, batch))
    train(model, batch, 3)
    loaded = bcdl.convert(net, method)
    loaded.load_state_dict(model.state_dict())
    for each in (model, loaded):
        scores = each.transformer.h[0].attn.c_proj.posterior().score.view(4, 8)
        assert (scores == scores[:, :1]).all()
        assert len(scores.unique()) == 4
    frozen = bcdl.freeze(loaded)
    assert repr(frozen) == repr(net)
    torch.testing.assert_close(outputs_for(frozen, batch), outputs_for(model.eval(), batch))


def test_the_kl_counts_a_shared_scale_once():
    net, batch = zoo.built(zoo.gpt2)
    shared, apart = (bcdl.convert(net, example_input=batch, group=g) for g in ("auto", "inputs"))
    layers = [each.transformer.h[0].attn.c_proj for each in (shared, apart)]
    kls = [type(layer).scale_kl([layer]).item() for layer in layers]
    assert kls[1] == pytest.approx(8 * kls[0])


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.inner, self.head = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 2)

    def forward(self, x):
        x = self.stem(x).relu()
        return self.head(x + self.inner(x))


@pytest.mark.parametrize("method", ["bayes_compression", "bayes_horseshoe"])
def test_a_layer_whose_scales_all_follow_trains(method):
    x = torch.randn(16, 4)
    train(model := bcdl.convert(Residual(), method, example_input=x), x, 2)
    assert all(layer.kl().isfinite() for layer in noisy_layers(model).values())


def test_all_readers_of_a_channel_share_its_scale_unless_they_were_trained_apart():
    net, x = Residual(), torch.randn(16, 4)
    shared, apart = (bcdl.convert(net, example_input=x, group=g) for g in ("auto", "inputs"))
    for model in (shared, apart):
        train(model, x, 5)
    assert torch.equal(shared.inner.scale, shared.head.scale)
    assert not torch.equal(apart.inner.scale, apart.head.scale)
    shared.load_state_dict(apart.state_dict())
    assert torch.equal(shared.eval()(x), apart.eval()(x))


@torch.no_grad()
def test_compress_removes_the_groups_that_died():
    net, batch = zoo.built(zoo.gpt2)
    model = bcdl.convert(net, example_input=batch)
    block = model.transformer.h[1]
    block.attn.c_proj.scale[0, 8], block.mlp.c_proj.scale[0, :5] = 0, 0  # the leader of one head
    assert "transformer.h.1.attn.c_attn" in noisy_layers(model)
    narrow = bcdl.compress(model, batch, weights_only=True, bits=14).load_into(copy.deepcopy(net))
    assert [each.attn.num_heads for each in narrow.transformer.h] == [4, 3]
    assert [each.mlp.c_fc.nf for each in narrow.transformer.h] == [48, 43]
    expected = outputs_for(model.eval(), batch)
    torch.testing.assert_close(outputs_for(narrow, batch), expected, atol=0.02, rtol=0)


@torch.no_grad()
def test_a_dead_filter_goes_only_if_its_constant_has_no_effect():
    def net(activation):
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv1d(2, 6, 3), activation, nn.Flatten(), nn.Linear(18, 2))

    x = torch.randn(4, 2, 5)
    for activation, filters in ((nn.ReLU(), 4), (nn.Sigmoid(), 6)):
        model = bcdl.convert(net(activation), example_input=x)
        model[0].scale[:2] = 0
        narrow = bcdl.compress(model, x, weights_only=True, bits=14).load_into(net(activation))
        assert narrow[0].out_channels == filters
        torch.testing.assert_close(narrow(x), model.eval()(x), atol=0.01, rtol=0)

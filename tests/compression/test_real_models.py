"""Models, batches and outputs as libraries give them. What counts is the loaded model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import bcdl
from bcdl.compression.quantize import laplace, layer

pytestmark = pytest.mark.filterwarnings("ignore:Unchecked", "ignore:The file is much worse")


class Net(nn.Module):
    """Named layers, and a function of the module and its inputs."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, *args, **kwargs):
        return self.function(self.layers, *args, **kwargs)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.GELU(), nn.Linear(16, outputs))


def restored(model, inputs, **options):
    options = {"calibration": inputs, **options}
    small = bcdl.compress(model, inputs, weights_only=True, **options)
    return small.load_into(copy.deepcopy(model)), small


def missed(ours, theirs, axis=-1):
    """The largest share of a channel's variance."""
    ours, theirs = (y.detach().float().movedim(axis, -1).flatten(0, -2) for y in (ours, theirs))
    return ((ours - theirs).square().mean(0) / theirs.var(0)).max().item()


@pytest.mark.parametrize("axis", [1, 2, 3])
def test_scores_are_kept_beside_boxes_on_any_axis(axis):
    def detect(layers, x):
        found = torch.cat([640 * layers.boxes(x).sigmoid(), layers.scores(x).sigmoid()], 1)
        return found.movedim(1, axis)

    model = Net(detect, boxes=nn.Conv2d(3, 4, 1), scores=nn.Conv2d(3, 2, 1))
    x = torch.randn(64, 3, 5, 5)
    assert missed(restored(model, x)[0](x), model(x), axis) < 0.02


def test_a_small_further_output_is_kept_beside_a_wide_one():
    model = Net(
        lambda m, x: (m.a(x), torch.cat([1e3 * m.b(x), m.c(x)], 1)),
        a=mlp(6, 3),
        b=mlp(6, 80),
        c=mlp(6, 1),
    )
    x = torch.randn(256, 6)
    assert missed(restored(model, x)[0](x)[1], model(x)[1]) < 0.05


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("lengths", [(1, 8), (8, 3)])
def test_a_decoders_tokens_count_by_its_own_mask(lengths, masked):
    def translate(m, input_ids, attention_mask, decoder_input_ids, decoder_attention_mask=None):
        context = (m.source(input_ids) * attention_mask[..., None]).mean(1, keepdim=True)
        return {"logits": m.head(m.target(decoder_input_ids) * (1 + context))}

    tables = {"source": nn.Embedding(20, 8), "target": nn.Embedding(20, 8, padding_idx=0)}
    model = Net(translate, **tables, head=nn.Linear(8, 20))
    masks = [(torch.arange(8) < n).long().repeat(64, 1) for n in lengths]
    source, target = (torch.randint(1, 20, (64, 8)) * mask for mask in masks)
    batch = {"input_ids": source, "attention_mask": masks[0], "decoder_input_ids": target}
    batch |= {"decoder_attention_mask": masks[1]} if masked else {}
    said = model(**batch)["logits"].argmax(2)
    options = {"val_data": [batch | {"labels": said}], "bits": 2, "allow_worse": True}
    loaded, small = restored(model, batch, **options)
    changed = (loaded(**batch)["logits"].argmax(2) != said).float()
    true = 100 * (changed[masks[1] == 1] if masked else changed).mean().item()
    assert true > 3
    assert small.check.file_error == pytest.approx(true, abs=0.01)


@pytest.mark.parametrize("routing", ["topk", "threshold"])
@pytest.mark.filterwarnings("error:No input reached")
def test_routed_experts_are_refitted_to_their_own_tokens(routing):
    def mix(m, x):
        x = m.stem(x)
        gates, y = m.router(x), torch.zeros_like(x)
        for number, expert in enumerate(m.experts):
            if routing == "topk":  # as many tokens as before, but other ones
                rows = gates[:, number].topk(len(x) // 2).indices
            else:
                rows = (gates[:, number] > 0).nonzero()[:, 0]
            y = y.index_add(0, rows, expert(x[rows]))
        return y

    experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
    model = Net(mix, stem=nn.Linear(8, 8), router=nn.Linear(8, 3), experts=experts)
    x, unseen = torch.randn(2, 512, 8)
    options = {"bits": 6, "allow_worse": True}
    calibrated, plain = (restored(model, x, calibration=c, **options)[0] for c in (x, None))
    misses = [
        (each(unseen) - model(unseen)).square().mean(1).median() for each in (calibrated, plain)
    ]
    assert misses[0] < misses[1]


@pytest.mark.parametrize(
    "mode",
    [
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: sdpa_kernel(SDPBackend.MATH),
        torch.enable_grad,
    ],
)
def test_a_mode_that_a_forward_sets_stays_its_own(mode):
    def state():
        sdp = torch.backends.cuda.flash_sdp_enabled()
        return torch.is_autocast_enabled("cpu"), sdp, torch.is_grad_enabled()

    def forward(m, x):
        outside = state()
        with mode():
            inside, y = state(), m.net(x)
            assert state() == inside
        assert state() == outside
        return m.head(y.float())

    model, x, before = (
        Net(forward, net=mlp(6, 8), head=nn.Linear(8, 3)),
        torch.randn(128, 6),
        state(),
    )
    assert missed(restored(model, x)[0](x), model(x)) < 0.02
    assert state() == before


@pytest.mark.parametrize("how", ["forward", "in place", "child"])
def test_the_compiler_is_not_let_loose_on_calibration(how):
    def backend(graph, inputs):
        raise AssertionError("compiled")

    plain, x = mlp(6, 3), torch.randn(128, 6)
    model = copy.deepcopy(plain)
    if how == "forward":
        model.forward = torch.compile(model.forward, backend=backend)
    else:
        (model if how == "in place" else model[0]).compile(backend=backend)
    small = bcdl.compress(model, x, weights_only=True, calibration=x)
    assert missed(small.load_into(mlp(6, 3))(x), plain(x)) < 0.01


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize(
    ("dtype", "cast"),
    [
        (torch.bfloat16, lambda x: x.to(torch.bfloat16)),
        (torch.half, lambda x: x.half()),
        (torch.double, lambda x: x.to(dtype=torch.double)),
    ],
)
def test_a_model_may_cast_its_input_to_its_own_type(dtype, cast, weights_only):
    model, x = Net(lambda m, x: m.net(cast(x)), net=mlp(6, 3)).to(dtype), torch.randn(128, 6)
    small = bcdl.compress(model, x, weights_only=weights_only, calibration=x)
    loaded = small.load_into(copy.deepcopy(model)) if weights_only else small.to_torch()
    assert missed(loaded(x), model(x)) < 0.02


def test_inputs_that_come_back_are_no_outputs():
    model = Net(
        lambda m, given: {**given, "id": given["x"].argmax(1), "y": m.net(given["x"])},
        net=mlp(6, 3),
    )
    batch = ({"x": torch.randn(128, 6)},)
    loaded, small = restored(model, batch, calibration=[batch], bits=3, allow_worse=True)
    assert 100 * missed(loaded(*batch)["y"], model(*batch)["y"]) > small.check.file_error / 2 > 0.1


@pytest.mark.parametrize("task", [None, "classification"])
def test_a_similarity_of_each_example_to_each(task):
    model = Net(
        lambda m, a, b: 10 * F.normalize(m.a(a)) @ F.normalize(m.b(b)).T, a=mlp(6, 8), b=mlp(4, 8)
    )
    pairs = torch.randn(300, 6), torch.randn(300, 4)
    loaded, small = restored(model, pairs, task=task)
    assert small.check.verdict == "close"
    assert (loaded(*pairs) - model(*pairs)).std() < 0.15 * model(*pairs).std()


@pytest.mark.parametrize("keep", [lambda y: y[y[:, 0] > y[:, 0].mean()], lambda y: y[y > 0][None]])
def test_outputs_whose_size_follows_the_weights_are_named(keep):
    model, x = Net(lambda m, x: keep(m.net(x)), net=mlp(6, 3)), torch.randn(512, 6)
    with pytest.raises(bcdl.BcdlError, match=r"size of the model's outputs .* raw outputs"):
        restored(model, x, bits=3)


def test_a_model_that_samples_is_named_as_the_cause():
    model = Net(lambda m, x: F.dropout(m.net(x), training=True), net=mlp(6, 3))
    with pytest.raises(bcdl.WorseError, match="other outputs at each call"):
        restored(model, torch.randn(64, 6), bits=8)


@pytest.mark.parametrize("words", [2000, 40], ids=["a small table", "a large one"])
def test_positions_past_the_longest_text_are_kept(words):
    def embed(m, ids):
        return m.net(m.words(ids) + m.places(torch.arange(ids.shape[1]))).mean(1)

    model = Net(embed, words=nn.Embedding(words, 16), places=nn.Embedding(64, 16), net=mlp(16, 8))
    model.layers.places.weight.data *= 0.1
    options = {"max_bytes": 2000 + 4 * words, "allow_worse": True}
    loaded, _ = restored(model, torch.randint(words, (128, 6)), **options)
    old, new = (each.layers.places.weight[6:] for each in (model, loaded))
    assert (new - old).norm() < 0.05 * old.norm()


def test_layers_that_nothing_reached_are_named_and_kept():
    model, x = Net(lambda m, x: m.used(x), used=mlp(6, 3), idle=nn.Linear(6, 9)), torch.randn(64, 6)
    with pytest.warns(UserWarning, match=r"No input reached layers\.idle\. "):
        loaded, _ = restored(model, x)
    old, new = (each.layers.idle.weight for each in (model, loaded))
    assert (new - old).norm() < 0.05 * old.norm()


def in_unlike_units(first):
    """The net gives the same for `x * units` as it gave for `x`."""
    units = torch.logspace(-4, 4, 6)
    weight = first.weight_ih_l0 if isinstance(first, nn.GRU) else first.weight
    weight.data /= units.view(-1, *[1] * (weight.dim() - 2))
    return units


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize("given", ["nothing", "calibration", "polishing", "retraining"])
def test_features_in_unlike_units_all_count(given, weights_only):
    model = mlp(6, 3)
    x = torch.randn(512, 6) * in_unlike_units(model[0])
    tune = {"polishing": bcdl.Tuning(1), "retraining": bcdl.Tuning(1, lr=0.01)}.get(given)
    options = {"calibration": None if given == "nothing" else x, "tune": tune}
    small = bcdl.compress(model, x, weights_only=weights_only, **options)
    loaded = small.load_into(mlp(6, 3)) if weights_only else small.to_torch()
    assert missed(loaded(x), model(x)) < 0.02
    assert small.nbytes < 450


@pytest.mark.parametrize("kind", ["convolution", "recurrent"])
def test_so_do_the_channels_of_a_signal(kind):
    if kind == "convolution":
        model = Net(lambda m, x: m.first(x.mT).mean(2), first=nn.Conv1d(6, 4, 3))
    else:
        model = Net(lambda m, x: m.first(x)[0][:, -1], first=nn.GRU(6, 4, batch_first=True))
    x = torch.randn(256, 5, 6) * in_unlike_units(model.layers.first)
    assert missed(restored(model, x)[0](x), model(x)) < 0.02


def test_a_very_wide_layer_gets_error_feedback(monkeypatch):
    for module in (layer, laplace):
        monkeypatch.setattr(module, "MAX_COLUMNS", 128)
    model, x = nn.Linear(160, 8), torch.randn(512, 160).cumsum(1)
    x = x - x.mean(1, keepdim=True)
    options = {"bits": 4, "allow_worse": True}
    calibrated, plain = (restored(model, x, calibration=c, **options)[0] for c in (x, None))
    assert missed(calibrated(x), model(x)) < missed(plain(x), model(x)) / 4


@pytest.mark.slow
def test_narrowing_for_ram_is_made_up_for_by_the_later_layers():
    """Each first filter is there four times, so a quarter of them can do all the work."""
    model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 2, 8), nn.Flatten())
    model[0].weight.data = model[0].weight.data[:4].repeat(4, 1, 1, 1)
    model[0].bias.data = model[0].bias.data[:4].repeat(4)
    model[0].weight.data *= (
        torch.tensor([1.0, 0.3, 0.3, 0.3]).repeat_interleave(4).view(-1, 1, 1, 1)
    )
    model[0].bias.data *= torch.tensor([1.0, 0.3, 0.3, 0.3]).repeat_interleave(4)
    model[2].weight.data = torch.randn(2, 16, 1, 1) * torch.randn(2, 1, 8, 8)
    x = torch.randn(2500, 1, 10, 10)
    ram = bcdl.compress(model, x, bits=8).to_integer(x[:64]).ram
    small = bcdl.compress(model, x, calibration=x, task="regression", max_ram=int(0.7 * ram))
    assert missed(small.to_torch()(x), model(x)) < 0.05


@pytest.mark.slow
class TestHuggingFace:
    @pytest.fixture(autouse=True)
    def _library(self):
        self.transformers = pytest.importorskip("transformers")

    def test_an_encoder_decoder_is_fed_its_labels(self):
        sizes = {"vocab_size": 60, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1}
        config = self.transformers.T5Config(**sizes, num_heads=2, decoder_start_token_id=0)
        model = self.transformers.T5ForConditionalGeneration(config).eval()
        source, labels = torch.randint(1, 60, (2, 64, 7))
        labels[:, 4:] = -100
        batch = {"input_ids": source, "attention_mask": torch.ones_like(source), "labels": labels}
        loaded, _ = restored(model, batch, calibration=[batch])
        assert loaded(**batch).loss.item() == pytest.approx(model(**batch).loss.item(), rel=0.02)

    def test_a_language_model_is_scored_on_the_next_token(self):
        config = self.transformers.GPT2Config(vocab_size=9, n_embd=16, n_layer=1, n_head=2)
        model, ids = self.transformers.GPT2LMHeadModel(config).eval(), torch.randint(9, (64, 8))
        batch = {"input_ids": ids, "labels": ids}
        with pytest.warns(UserWarning, match="no better than a constant"):
            _, small = restored(model, batch, calibration=None, val_data=[batch], bits=12)
        wrong = model(ids).logits[:, :-1].argmax(2) != ids[:, 1:]
        assert small.check.model_error == pytest.approx(100 * wrong.float().mean().item())

"""Any module goes to a file, and back into its own class."""

import copy

import pytest
import torch
from command_line import refuse, succeed
from piped import job_of
from safetensors.torch import load_file
from torch import nn

import bcdl
from bcdl.compression.data import Data
from bcdl.data.given import spooled

pytestmark = pytest.mark.filterwarnings("ignore:Unchecked")


class Conv1D(nn.Module):
    """A dense layer as Hugging Face's GPT-2 has it, with its inputs first."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)
        self.bias = nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x.flatten(0, -2), self.weight).unflatten(0, x.shape[:-1])


class Text(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.tokens, self.widen = nn.Embedding(50, width), Conv1D(width, 24)
        self.recurrent = nn.LSTM(24, width, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(width, 2, 32, batch_first=True)
        self.head = nn.Linear(width, 50, bias=False)
        self.head.weight = self.tokens.weight
        self.register_buffer("order", torch.randperm(50) + 2**40)
        self.register_buffer("banned", torch.zeros(50).index_fill(0, torch.tensor(3), -torch.inf))

    def forward(self, input_ids, attention_mask):
        x = self.recurrent(self.widen(self.tokens(self.order[input_ids] - 2**40)))[0]
        x = self.attention(x, src_key_padding_mask=attention_mask == 0)
        return {"logits": self.head(x) / 4 + self.banned}


def volume():
    return nn.Sequential(
        nn.Conv3d(2, 6, 2), nn.BatchNorm3d(6), nn.ReLU(), nn.ConvTranspose3d(6, 4, 2, groups=2),
        nn.ConvTranspose3d(4, 3, 2),
    )  # fmt: skip


def texts(count, length):
    mask = torch.arange(length) < torch.randint(2, length + 1, (count, 1))
    return {"input_ids": torch.randint(40, (count, length)), "attention_mask": mask.long()}


def gap(model, other, example):
    ours, theirs = (net.eval()(**example)["logits"].softmax(-1) for net in (model, other))
    return (ours - theirs).abs().sum(-1)[example["attention_mask"] == 1].mean().item()


def test_every_kind_of_tensor_comes_back(tmp_path):
    model, example = Text(), texts(4, 7)
    bcdl.compress(model, example, weights_only=True, bits=16).save(tmp_path / "text.bcdl")
    fresh = Text()
    assert gap(model, fresh, example) > 0.3
    assert bcdl.load(tmp_path / "text.bcdl").load_into(fresh) is fresh
    assert gap(model, fresh, example) < 1e-3
    assert fresh.head.weight is fresh.tokens.weight
    assert torch.equal(fresh.order, model.order)
    assert torch.equal(fresh.banned, model.banned)


def test_tied_weights_are_stored_once():
    tied, example = Text(), texts(2, 5)
    apart = copy.deepcopy(tied)
    apart.head.weight = nn.Parameter(tied.head.weight.clone())
    small, large = (bcdl.compress(m, example, weights_only=True, bits=8) for m in (tied, apart))
    assert large.nbytes - small.nbytes > 50 * 16 * 0.8
    with pytest.raises(bcdl.BcdlError, match=r"ties head\.weight to tokens\.weight"):
        large.load_into(Text())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_volumes_in_any_precision(dtype):
    model, x = volume(), torch.randn(8, 2, 3, 4, 5)
    model(x + 1)  # for statistics
    model = model.to(dtype)
    small = bcdl.compress(model, x.to(dtype), weights_only=True, bits=12)
    loaded = small.load_into(volume().to(dtype)).state_dict()
    torch.testing.assert_close(loaded, model.state_dict(), rtol=0.01, atol=1e-3)
    assert torch.equal(loaded["1.running_var"], model[1].running_var)
    assert {entry.dtype for entry in small.state.entries} == {str(dtype)[6:], "int64"}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda m: m.__setitem__(4, nn.ConvTranspose3d(4, 5, 2)), r"4\.weight has the shape"),
        (lambda m: m.append(nn.PReLU()), r"model has 5\.weight, which the file lacks"),
        (lambda m: m.pop(4), r"file has 4\.weight, which the model lacks"),
        (lambda m: setattr(m[1], "running_var", torch.ones(6).long()), "running_var holds float32"),
    ],
)
def test_the_wrong_model_is_named_and_left_alone(spoil, message):
    small = bcdl.compress(volume(), torch.zeros(1, 2, 3, 3, 3), weights_only=True)
    spoil(wrong := volume())
    before = copy.deepcopy(wrong.state_dict())
    with pytest.raises(bcdl.BcdlError, match=message):
        small.load_into(wrong)
    torch.testing.assert_close(wrong.state_dict(), before, rtol=0, atol=0)


def test_each_kind_of_file_names_the_other():
    net, x = nn.Linear(3, 2), torch.zeros(1, 3)
    with pytest.raises(bcdl.BcdlError, match="weights_only=True"):
        bcdl.compress(net, x).load_into(net)
    with pytest.raises(bcdl.BcdlError, match="load_into"):
        bcdl.compress(net, x, weights_only=True).predict(x)
    with pytest.raises(bcdl.BcdlError, match="weights_only=True"):
        bcdl.compress(Text(), texts(2, 5))


def test_a_converted_model_loads_into_the_plain_class_without_its_dead_units():
    net, x = nn.Sequential(nn.Linear(6, 8), nn.Softshrink(), nn.Linear(8, 3)), torch.randn(5, 6)
    model = bcdl.convert(net)
    nn.init.constant_(model[2].scale_log_var[:, :5], 5)
    loaded = bcdl.compress(model, x, weights_only=True, bits=16).load_into(net)
    assert loaded[2].weight.shape == (3, 3)
    torch.testing.assert_close(loaded(x), bcdl.freeze(model)(x), atol=1e-3, rtol=0)


@pytest.mark.parametrize("labelled", [False, True])
def test_texts_of_different_lengths_meet_a_budget(labelled):
    model, unseen = Text().eval(), texts(30, 6)
    batches = [texts(12, length) for length in (5, 8, 6, 9) * 2]
    given = {"calibration": iter(batches)}
    if labelled:
        batches = [{**b, "labels": model(**b)["logits"].argmax(-1)} for b in batches]
        given = {"data": batches, "tune": bcdl.Tuning(epochs=2)}
    blind, informed = (
        bcdl.compress(model, batches[0], weights_only=True, max_bytes=4500, **options)
        for options in ({}, given)
    )
    assert 0.9 * 4500 < informed.nbytes <= 4500
    assert informed.task == bcdl.Task(last_axis=True)
    assert (informed.check.labelled, blind.check.verdict) == (labelled, "unchecked")
    gaps = [gap(model, small.load_into(Text()), unseen) for small in (blind, informed)]
    assert gaps[1] < 0.8 * gaps[0]


@pytest.mark.parametrize(("length", "thin"), [(3, True), (200, False)])
def test_each_token_of_a_held_out_text_counts_as_an_answer(length, thin):
    batches = [texts(16, length)]
    examples = spooled("data", batches, batches[0], Text(), labelled=False, any_shape=True)
    job = job_of(Text(), batches[0], Data(*examples.hold_out(1 / 4)), weights_only=True)
    assert (job.evaluator.extra is not None) == thin


def test_export_and_inspect(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = bcdl.compress(Text().bfloat16(), texts(2, 5), weights_only=True)
    small.save("text.bcdl")
    succeed("export", "file=text.bcdl", "format=safetensors", "out=.")
    expected = small.load_into(Text().bfloat16()).state_dict()
    torch.testing.assert_close(load_file("model.safetensors"), dict(expected), rtol=0, atol=0)
    assert "safetensors" in refuse("export", "file=text.bcdl", "format=onnx")
    lines = succeed("inspect", "file=text.bcdl").splitlines()
    assert any("tokens.weight = head.weight" in line and "50 x 16" in line for line in lines)
    assert f"{small.nbytes:,} bytes" in lines[0]


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_hugging_face_model_generates(calibrated):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=60, n_positions=16, n_embd=16, n_layer=1, n_head=2, initializer_range=0.3
    )
    config.use_cache = False  # it then makes its mask under torch.vmap
    given = [{"input_ids": torch.randint(60, (32, 10))}] if calibrated else None
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.randint(60, (2, 4))
    small = bcdl.compress(
        model, {"input_ids": prompt}, weights_only=True, calibration=given, bits=16
    )
    fresh = small.load_into(transformers.GPT2LMHeadModel(config).eval())
    options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(fresh.generate(prompt, **options), model.generate(prompt, **options))

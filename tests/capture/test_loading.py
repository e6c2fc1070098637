"""Loading a weights-only file into models as users build them, and refusing huge ones at once."""

import re

import pytest
import torch
from torch import nn

import bcdl
from bcdl.capture.lower import lower
from bcdl.capture.state import state_of
from bcdl.codec import file
from bcdl.graph.steps import code_of, step_of
from bcdl.graph.weights import Weights


def stored(model):
    """A file of 16-bit weights, without the search and the checks of `compress`."""
    state, step = state_of(model), step_of(code_of(torch.tensor([2.0**-12]).numpy()))
    weights = {
        name: Weights(
            (layer.weights.real / step).round().astype("int32"), step, layer.weights.bias, step[0]
        )
        for name, layer in state.layers.items()
    }
    return bcdl.CompressedModel(file.encode(state.with_weights(weights)).content)


class Speller(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters, self.drop = nn.Embedding(9, 6), nn.Dropout()
        self.memory, self.norm = nn.GRU(6, 6, batch_first=True), nn.BatchNorm1d(6)
        self.head = nn.Linear(6, 9)
        self.head.weight = self.letters.weight

    def forward(self, tokens):
        return self.head(self.norm(self.memory(self.drop(self.letters(tokens)))[0][:, -1]))


TOKENS = torch.arange(24).view(4, 6) % 9


@pytest.mark.parametrize("wrap", [nn.Sequential, nn.DataParallel])
def test_dropout_is_off_and_statistics_stay(wrap):
    model = nn.Sequential(Speller()) if wrap is nn.Sequential else Speller()
    loaded = stored(model).load_into(wrap(Speller()))
    assert not any(module.training for module in loaded.modules())
    torch.testing.assert_close(loaded(TOKENS).cpu(), model.eval()(TOKENS), atol=5e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_model_on_the_meta_device_is_filled(dtype):
    small = stored(Speller())
    with torch.device("meta"):
        empty = Speller().to(dtype)
    empty.head.bias.requires_grad_(False)
    small.load_into(empty)
    assert torch.equal(empty(TOKENS), small.load_into(Speller().to(dtype))(TOKENS))
    assert empty.head.weight is empty.letters.weight
    assert (empty.head.weight.requires_grad, empty.head.bias.requires_grad) == (True, False)


@pytest.mark.parametrize("buffer", [False, True])
def test_a_tensor_that_no_file_holds_is_named_or_kept(buffer):
    small = stored(Speller())
    with torch.device("meta"):
        empty, rates = Speller(), torch.ones(3)
    if buffer:
        empty.drop.register_buffer("rates", None, persistent=False)
    empty.drop.rates = rates
    with pytest.raises(bcdl.BcdlError, match=r"drop\.rates is on the meta device"):
        small.load_into(empty)
    assert all(parameter.is_meta for parameter in empty.parameters())
    empty.drop.rates = torch.ones(3)
    assert small.load_into(empty).drop.rates.tolist() == [1, 1, 1]


def test_an_offloaded_model_is_refused():
    model = Speller()
    small, model.norm._hf_hook = stored(model), object()
    model.norm.to("meta")
    with pytest.raises(bcdl.BcdlError, match=r"norm\.weight is offloaded"):
        small.load_into(model)


def holding(tensors):
    """A module with this state dict."""
    root = nn.Module()
    for name, tensor in tensors.items():
        *path, last = name.split(".")
        module = root
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        module.register_parameter(last, nn.Parameter(tensor.clone()))
    return root


def hugging_face(name):
    transformers = pytest.importorskip("transformers", "5")
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "initializer_range": 0.3}
    if name == "vit":
        config = transformers.ViTConfig(image_size=8, patch_size=4, **sizes)
        return transformers.ViTForImageClassification(config).eval(), torch.randn(2, 3, 8, 8)
    config = transformers.MixtralConfig(vocab_size=9, num_key_value_heads=1, **sizes)
    return transformers.MixtralForCausalLM(config).eval(), TOKENS


def as_in_version_4(model, folder):
    """transformers 5 still saves under the old names."""
    from safetensors.torch import load_file

    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    assert tensors.keys() != model.state_dict().keys()
    return tensors


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vit", "mixtral"])
def test_a_file_from_transformers_4_loads_under_5(name, tmp_path):
    model, x = hugging_face(name)
    old = holding(as_in_version_4(model, tmp_path))
    alone = stored(old).load_into(hugging_face(name)[0])
    inner = stored(nn.Sequential(old, nn.Linear(2, 2))).load_into(
        nn.Sequential(hugging_face(name)[0], nn.Linear(2, 2))
    )[0]
    for loaded in (alone, inner):
        torch.testing.assert_close(loaded(x).logits, model(x).logits, atol=0.02, rtol=0)


@pytest.mark.slow
def test_what_transformers_cannot_rename_is_explained(tmp_path):
    model, _ = hugging_face("vit")
    tensors = as_in_version_4(model, tmp_path)
    del tensors["classifier.weight"]
    with pytest.raises(bcdl.BcdlError, match="major version of transformers"):
        stored(holding(tensors)).load_into(model)


def huge(rows, columns):
    """It takes no memory until it is copied."""
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(torch.zeros((), dtype=torch.half).expand(rows, columns))
    return layer


@pytest.mark.parametrize("capture", [state_of, lambda model: lower(model, torch.zeros(1, 1 << 20))])
def test_too_many_weights_are_refused_before_any_copy(capture):
    with pytest.raises(bcdl.BcdlError, match=re.escape(f"{1 << 40:,}")):
        capture(huge(1 << 20, 1 << 20))


def test_so_are_too_many_rows_or_exact_bytes():
    with pytest.raises(bcdl.BcdlError, match="It has rows"):
        state_of(huge(1 << 25, 2))
    model = nn.Linear(2, 2)
    model.register_buffer("table", torch.zeros(()).expand(1 << 40))
    with pytest.raises(bcdl.BcdlError, match="bytes kept exactly"):
        state_of(model)

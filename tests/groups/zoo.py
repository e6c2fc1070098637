"""Small models of the classes that people use, each with a batch. Their weights are large enough
for a wrong split of heads to show."""

import pytest
import torch
from torch import nn


def hugging_face(model, config, **sizes):
    transformers = pytest.importorskip("transformers")
    return getattr(transformers, model)(getattr(transformers, config)(**sizes))


def _tokens(count, *names):
    return {name: torch.randint(3, 50, (count, 7)) for name in names or ["input_ids"]}


_BLOCKS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_BLOCKS |= {"intermediate_size": 48, "initializer_range": 0.2}
_IDS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def bert(count):
    return hugging_face("BertForSequenceClassification", "BertConfig", **_BLOCKS, **_IDS), _tokens(
        count
    )


def distilbert(count):
    sizes = {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48, "initializer_range": 0.2}
    model = hugging_face("DistilBertForSequenceClassification", "DistilBertConfig", **sizes, **_IDS)
    return model, _tokens(count)


def gpt2(count):
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_inner": 48, "initializer_range": 0.2}
    return hugging_face("GPT2LMHeadModel", "GPT2Config", n_positions=32, **sizes, **_IDS), _tokens(
        count
    )


def llama(count):
    sizes = {**_BLOCKS, **_IDS, "num_key_value_heads": 2}
    return hugging_face("LlamaForCausalLM", "LlamaConfig", **sizes), _tokens(count)


def t5(count):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    model = hugging_face(
        "T5ForConditionalGeneration", "T5Config", decoder_start_token_id=0, **sizes, **_IDS
    )
    return model, _tokens(count, "input_ids", "decoder_input_ids")


def whisper(count):
    sizes = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 10, "init_std": 0.2}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}
    sizes |= {
        "decoder_start_token_id": 1,
        "begin_suppress_tokens": None,
        "max_target_positions": 32,
    }
    model = hugging_face("WhisperForConditionalGeneration", "WhisperConfig", **sizes, **_IDS)
    return model, {
        "input_features": torch.randn(count, 8, 20),
        **_tokens(count, "decoder_input_ids"),
    }


def vit(count):
    sizes = {"image_size": 16, "patch_size": 8, "num_labels": 5, **_BLOCKS}
    model = hugging_face("ViTForImageClassification", "ViTConfig", **sizes)
    return model, {"pixel_values": torch.randn(count, 3, 16, 16)}


def encoder(count):
    layer = nn.TransformerEncoderLayer(16, 2, 96, batch_first=True)
    model = nn.Sequential(nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(80, 3))
    return model, torch.randn(count, 5, 16)


def timm_cnn(count):
    """It has depthwise filters, squeeze-and-excite, residual sums and BatchNorm."""
    model = pytest.importorskip("timm").create_model("test_efficientnet", num_classes=5)
    images = torch.randn(count, 3, 32, 32)
    torch.optim.swa_utils.update_bn([torch.randn(16, 3, 32, 32)], model)
    return model, images


MODELS = [bert, distilbert, gpt2, llama, t5, whisper, vit, encoder, timm_cnn]


def built(make, count=2, seed=0):
    torch.manual_seed(seed)
    model, batch = make(count)
    return model.eval(), batch

"""runtime=gguf and format=gguf, read with the gguf package, and run in llama.cpp where its programs
are on the PATH."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from random import Random

import gguf
import numpy as np
import pytest
import torch
import transformers as hf
from command_line import refuse, succeed
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splits

import bcdl
from bcdl.export.gguf import vocabulary
from bcdl.export.gguf.file import write

pytestmark = pytest.mark.filterwarnings("ignore:.*checked")
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="needs llama.cpp")

WORDS = ["the", "then", "other", "there", "It's", "NASA's", "naïve", "世界", "1", "12", "2024"]
WORDS += ["a/b", ",", "...", "\n", " ", "\n\n"]
TEXT = " ".join(Random(0).choices(WORDS, k=400))
TEMPLATE = (
    "{% for m in messages %}<s>{{ m['role'] }}: {{ m['content'] }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
STEPS = {name: steps for steps, name in vocabulary._OF_BYTES.items()}
SIZES = {"vocab_size": 352, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
SIZES |= {"initializer_range": 0.15, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}


@cache
def tokenizer(kind="smollm"):
    backend = Tokenizer(models.BPE(ignore_merges=kind in ("llama-bpe", "tekken")))
    if kind == "pieces":
        backend = sentencepiece()
    else:
        steps = [splits.Digits(True)] * (kind == "smollm")
        steps += [splits.Split(Regex(x), "isolated") for x in STEPS[kind] if "|" in x]
        by_regex = kind in ("gpt-2", "smollm")
        steps.append(splits.ByteLevel(add_prefix_space=False, use_regex=by_regex))
        backend.pre_tokenizer = splits.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"initial_alphabet": splits.ByteLevel.alphabet(), "show_progress": False}
        trainer = trainers.BpeTrainer(vocab_size=340, special_tokens=["<s>", "</s>"], **options)
        backend.train_from_iterator([TEXT], trainer)  # unsplit, so that each way to split shows
        backend.pre_tokenizer = splits.Sequence(steps)
    if kind in ("pieces", "llama-bpe"):
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special)


def sentencepiece():
    pieces = ["▁t", "he", "er", "▁the", "th", "▁▁", "her", "▁th", "ther", "the", *"▁thernoI12"]
    ids = ["<s>", "</s>", "<unk>", *(f"<0x{n:02X}>" for n in range(256)), *pieces]
    halves = [(piece[:n], piece[n:]) for piece in pieces for n in range(1, len(piece))]
    merges = [pair for pair in halves if set(pair) <= set(pieces)]
    ids = {token: n for n, token in enumerate(ids)}
    backend = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(steps)
    return backend


def model_of(family="Llama", **options):
    config = getattr(hf, f"{family}Config")(**SIZES | options)
    model = getattr(hf, f"{family}ForCausalLM")(config).eval()
    for vector in (x for x in model.parameters() if x.dim() == 1):
        vector.data += 0.3 * torch.randn_like(vector)
    return model


def compressed(model, kind="smollm", **options):
    example = {"input_ids": torch.zeros(1, 4).long(), "use_cache": False}
    processor = tokenizer(kind) if isinstance(kind, str) else kind
    return bcdl.compress(model, example, runtime="gguf", processor=processor, **options)


def exported(small, folder):
    return write(small.state, folder).files[0]


def run(*command):
    words = list(map(str, command))
    options = {"capture_output": True, "check": True, "timeout": 120, "stdin": subprocess.DEVNULL}
    return subprocess.run(words, **options).stdout.decode(errors="replace")


@pytest.mark.parametrize(("bits", "kind"), [(4, "IQ4_NL"), (8, "Q8_0")])
def test_the_blocks_hold_the_weights_that_were_checked(bits, kind, tmp_path):
    model = model_of(tie_word_embeddings=True).bfloat16()
    small = compressed(model, bits=bits)
    reader, loaded = gguf.GGUFReader(exported(small, tmp_path)), small.to_torch()
    kinds = {x.name: x.tensor_type.name for x in reader.tensors}
    found = {x.name: gguf.dequantize(x.data, x.tensor_type) for x in reader.tensors}
    assert (kinds["token_embd.weight"], kinds["blk.0.ffn_up.weight"]) == ("Q8_0", kind)
    assert "output.weight" not in kinds
    assert small.runtime == "gguf"
    block, original = loaded.model.layers[0], model.model.layers[0].mlp.up_proj.weight
    neighbours = [16 * head + n // 2 + 8 * (n % 2) for head in range(2) for n in range(16)]
    for name, tensor in {
        "token_embd": loaded.lm_head.weight,
        "blk.0.ffn_up": block.mlp.up_proj.weight,
        "blk.0.attn_k": block.self_attn.k_proj.weight[neighbours],
        "output_norm": model.model.norm.weight.float(),
    }.items():
        assert np.array_equal(found[f"{name}.weight"], tensor.detach())
    assert (block.mlp.up_proj.weight - original).norm() < 1.6 * 2**-bits * original.norm()
    assert reader.fields["tokenizer.chat_template"].contents() == TEMPLATE
    assert reader.fields["tokenizer.ggml.pre"].contents() == "smollm"


def test_calibration_beats_rounding_to_the_nearest_level():
    model, ids = model_of(), torch.randint(24, (40, 16))
    batch = {"input_ids": ids[:32], "use_cache": False}
    files = (compressed(model, bits=4, calibration=x, allow_worse=True) for x in ([batch], None))
    with torch.no_grad():
        theirs, *ours = (
            x(ids[32:]).logits.log_softmax(2)
            for x in (model, *map(bcdl.CompressedModel.to_torch, files))
        )
    calibrated, plain = ((theirs.exp() * (theirs - x)).sum() for x in ours)
    assert calibrated < plain / 2


def test_a_tokenizer_from_a_folder_keeps_its_splitting_and_named_templates(tmp_path):
    tokenizer().save_pretrained(tmp_path)
    loaded = hf.GPT2TokenizerFast.from_pretrained(tmp_path, unk_token="<s>")
    loaded.chat_template = {"default": TEMPLATE, "tool_use": "tools"}
    small = compressed(model_of(), loaded)
    fields = gguf.GGUFReader(exported(small, tmp_path)).fields
    names = "ggml.pre", "chat_template", "chat_template.tool_use"
    assert [fields[f"tokenizer.{x}"].contents() for x in names] == ["smollm", TEMPLATE, "tools"]
    assert small.to_processor().chat_template == loaded.chat_template


def test_without_a_budget_the_steps_are_the_finest():
    model, batch = model_of(), {"input_ids": torch.randint(24, (8, 16)), "use_cache": False}
    files = [compressed(model, calibration=[batch], bits=bits) for bits in (None, 8)]
    assert files[0].content == files[1].content


def test_a_model_that_differs_from_its_config_is_refused():
    model = model_of(num_hidden_layers=2)
    del model.model.layers[1]
    with pytest.raises(bcdl.BcdlError, match=r"blk.1.attn_q .* no such tensor"):
        compressed(model)


def stripping_tokenizer():
    backend = Tokenizer.from_str(tokenizer().backend_tokenizer.to_str())
    backend.add_tokens([AddedToken("<x>", lstrip=True)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend)


def other_tokenizer():
    backend = Tokenizer.from_str(tokenizer().backend_tokenizer.to_str())
    backend.normalizer = normalizers.Lowercase()
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({"family": "Gemma"}, {}, "is a GemmaForCausalLM"),
        ({"hidden_act": "gelu"}, {}, "hidden_act=gelu"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, {}, "type dynamic"),
        ({"intermediate_size": 48}, {}, r"down_proj.weight has the shape \(64, 48\)"),
        ({"vocab_size": 300}, {}, "340 tokens"),
        ({}, {"kind": other_tokenizer}, "Lowercase"),
        ({}, {"kind": stripping_tokenizer}, "'<x>' has .*lstrip"),
        ({"family": "Qwen2", "head_dim": 32}, {}, "head_dim=32"),
        ({}, {"kind": lambda: None}, "processor=tokenizer"),
        ({}, {"bits": 4, "max_bytes": 9000}, "bits=4 fixes"),
        ({}, {"max_compute": 0.5}, "max_compute or runtime=gguf"),
        ({}, {"tune": bcdl.Tuning(2)}, "tune"),
    ],
)
def test_what_llama_cpp_would_run_otherwise_is_refused_before_the_work(
    model, options, message, monkeypatch
):
    monkeypatch.delattr("bcdl.compression.pipeline.run")
    options = {key: x() if key == "kind" else x for key, x in options.items()}
    with pytest.raises(bcdl.BcdlError, match=message):
        compressed(model_of(**model), **options)


def test_another_grid_and_damaged_attachments_are_not_exported(tmp_path):
    model, ids = model_of(), torch.zeros(1, 4).long()
    with pytest.raises(bcdl.BcdlError, match="with runtime=gguf"):
        exported(bcdl.compress(model, ids, processor=tokenizer(), bits=8), tmp_path)
    state = compressed(model).state
    for name in ("config.json", "tokenizer.json"):
        with pytest.raises(bcdl.BcdlError, match="damaged"):
            write(replace(state, attachments={**state.attachments, name: b"[]"}), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_from_a_folder_to_a_chat(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT * 3, "utf-8")
    for part in (model_of(initializer_range=0.05), tokenizer()):
        part.save_pretrained("model")
    options = json.loads((path := Path("model/tokenizer_config.json")).read_text())
    path.write_text(json.dumps(options | {"tokenizer_class": "GPT2Tokenizer", "unk_token": "<s>"}))
    keys = "compress", "net=hub", "net.name=model", "data=text", "data.path=text.txt", "device=cpu"
    assert "format=gguf" in succeed(*keys, "runtime=gguf", "bits=4", "out=small")
    without_torch = "import sys, bcdl.cli; sys.modules['torch'] = None; bcdl.cli.main(sys.argv[1:])"
    export = "export", "file=small/model.bcdl", "format=gguf", "out=cpp"
    run(sys.executable, "-c", without_torch, *export)
    assert gguf.GGUFReader("cpp/model.gguf").fields["tokenizer.ggml.pre"].contents() == "smollm"
    assert "overwrite" in refuse(*export)
    if shutil.which("llama-completion"):
        chat = "--jinja", "-cnv", "-st", "-p", "there", "-n", 1, "-t", 1, "--special"
        assert "<s>user: there</s><s>assistant:" in run(
            "llama-completion", "-m", "cpp/model.gguf", *chat
        )


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("kind", [*STEPS, "pieces"])
def test_llama_cpp_gives_the_tokenizers_tokens(kind, tmp_path):
    path = exported(compressed(model_of(), kind), tmp_path)
    (tmp_path / "text").write_bytes((text := f"{TEXT}</s>{TEXT[:40]}x").encode())
    said = run("llama-tokenize", "-m", path, "-f", tmp_path / "text", "--ids", "--no-escape")
    assert json.loads(said) == tokenizer(kind)(text)["input_ids"]


ORIGINAL = {"factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    "options",
    [
        {"tie_word_embeddings": True, "rope_theta": 300.0},
        {"attention_bias": True, "mlp_bias": True},
        {"rope_scaling": LLAMA3},
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        {"family": "Mistral", "head_dim": 32},
        {"family": "SmolLM3", "num_hidden_layers": 4, "initializer_range": 0.1},
        {"family": "Qwen2", "rope_scaling": {"rope_type": "yarn"} | ORIGINAL},
        {"family": "Qwen3", "head_dim": 32},
    ],
    ids=str,
)
@torch.no_grad()
def test_llama_cpp_predicts_as_the_file_does(options, tmp_path):
    small, text, logits = compressed(model_of(**options), bits=4), tmp_path / "t", tmp_path / "l"
    text.write_text(TEXT * 2, "utf-8")
    scored = "-c", 64, "-b", 64, "--chunks", 1, "-t", 1, "--kl-divergence-base", logits
    run("llama-perplexity", "-m", exported(small, tmp_path), "-f", text, *scored)
    # After its tokens, each later position has a scale, an offset, and log chances in 16 bits.
    ids = np.fromfile(logits, np.int32, 64, offset=20)
    rows = np.fromfile(logits, [("line", "f4", 2), ("q", "u2", 352)], offset=20 + 4 * 64)
    theirs = torch.tensor(rows["q"] * rows["line"][:, :1] + rows["line"][:, 1:])
    ours = small.to_torch()(torch.tensor(ids)[None].long()).logits[0, 32:63].log_softmax(1)
    assert (ours.exp() * (ours - theirs)).sum(1).mean() < 0.002

"""From a model's folder and a text file to a file that is complete in itself."""

import json
from collections import Counter
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import soundfile
import tiny_models as tiny
import torch
import transformers as hf
from command_line import refuse, succeed
from huggingface_hub import errors
from PIL import Image
from safetensors.torch import load_file
from tokenizers import Tokenizer

import bcdl
from bcdl.codec import file
from bcdl.data import text
from bcdl.nets.hub import files
from bcdl.nets.hub.folder import PROMPTS, folder_of
from bcdl.nets.hub.pooling import Pooling
from bcdl.nets.hub.pretrained import load

TEXT = ("data=text", "data.path=lines.txt")


@pytest.fixture(autouse=True)
def _in_a_folder_with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lines.txt").write_text("\n".join(tiny.lines()))


def command(*keys, name="model"):
    return "compress", "net=hub", f"net.name={name}", "bits=8", "device=cpu", "out=small", *keys


def compressed(*keys):
    printed = succeed(*command(*keys))
    return bcdl.load("small/model.bcdl"), printed


def exported():
    succeed("export", "file=small/model.bcdl", "format=transformers", "out=folder")
    return Path("folder")


def test_an_embedder_builds_itself_and_its_tokenizer(tmp_path):
    model = tiny.bert()
    tiny.with_pooling(tiny.saved(Path("model"), model))
    small, printed = compressed(*TEXT)
    assert (small.task.kind, small.check.measure) == ("embedding", "cosine")
    assert "mean cosine is" in printed
    assert "format=transformers" in printed
    assert not any(tmp_path.name.encode() in content for content in small.attachments.values())

    texts = tiny.lines(3, (2, 9, 60), seed=5)
    batch = small.to_processor()(texts, padding=True, truncation=True, return_tensors="pt")
    bare = Tokenizer.from_str(small.attachments["tokenizer.json"].decode())
    assert [each.ids for each in bare.encode_batch(texts)] == batch["input_ids"].tolist()
    assert batch["input_ids"].shape[1] == 40
    ours, theirs = (m(**batch).last_hidden_state for m in (small.to_torch(), model))
    assert 0 < (ours - theirs).norm() < 0.03 * theirs.norm()
    assert (exported() / "1_Pooling/config.json").exists()


def test_a_language_model_takes_running_text_and_keeps_its_ties_and_settings():
    model = tiny.llama()
    model.generation_config.update(max_new_tokens=5, min_new_tokens=5)
    tiny.saved(Path("model"), model)
    Path("lines.txt").write_text(" ".join(tiny.lines()))
    small, _ = compressed(*TEXT)
    assert "next token changes in" in str(small.check)
    assert "nats" in str(small.check)
    assert "lm_head.weight" not in load_file(exported() / "model.safetensors")
    opened, prompt = hf.AutoModelForCausalLM.from_pretrained("folder"), torch.tensor([[2, 9, 7]])
    assert opened.config.use_cache
    assert opened.generate(prompt).shape == (1, 8)
    assert opened.generate(prompt).equal(small.to_torch().generate(prompt))


@pytest.mark.slow
def test_an_encoder_decoder_generates_as_it_did():
    model = tiny.t5()
    tiny.saved(Path("model"), model)
    small, _ = compressed(*TEXT, "data.limit=32")
    assert small.check.measure == "tokens"
    opened = hf.AutoModelForSeq2SeqLM.from_pretrained(exported())
    batch = tiny.tokenizer()(tiny.lines(4, seed=1), padding=True, return_tensors="pt")
    assert opened.generate(**batch).equal(model.generate(**batch))


@pytest.mark.slow
def test_images_go_through_the_processor_and_folders_may_be_labels():
    classes = "cat", "dog"
    config = hf.ViTConfig(**tiny.SIZES, image_size=8, patch_size=4, id2label={0: "cat", 1: "dog"})
    processor = hf.ViTImageProcessor(size={"height": 8, "width": 8})
    tiny.saved(Path("model"), hf.ViTForImageClassification(config), processor)
    for n, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (80, 9, 11), np.uint8)):
        Path("images", classes[n % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"images/{classes[n % 2]}/{n}.png")
    small, _ = compressed("data=image_folder", "data.path=images")
    assert small.check.labelled
    assert small.task.names == ("cat", "dog")
    assert small.to_processor().size["height"] == 8


@pytest.mark.slow
def test_sounds_are_resampled_for_the_model():
    convolutions = {"conv_dim": [8], "conv_kernel": [20], "conv_stride": [20]}
    config = hf.Wav2Vec2Config(**tiny.SIZES, **convolutions, num_conv_pos_embeddings=4)
    model = hf.Wav2Vec2ForSequenceClassification(config)
    tiny.saved(Path("model"), model, hf.Wav2Vec2FeatureExtractor())
    Path("sounds").mkdir()
    for n in range(64):
        soundfile.write(f"sounds/{n}.wav", np.sin(np.arange(200 + n % 2 * 40) * (n + 1) / 30), 8000)
    small, _ = compressed("data=audio_folder", "data.path=sounds")
    assert small.check.verdict == "close"
    assert type(small.to_torch()) is type(model)


def edit_config(**changes):
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_stored_tokenizer_lowers_pads_and_cuts_as_the_model_needs():
    model = hf.RobertaModel(
        hf.RobertaConfig(**tiny.SIZES, vocab_size=64, max_position_embeddings=12)
    )
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = None
    tiny.with_pooling(tiny.saved(Path("model"), model, tokenizer))
    Path("model/sentence_bert_config.json").write_text('{"do_lower_case": true}')
    bare = Tokenizer.from_str(load("model").attachments["tokenizer.json"].decode())
    short, long = (each.ids for each in bare.encode_batch(["W7", "w7 " * 30]))
    assert (short[:3], len(short), len(long)) == ([2, 11, 1], 10, 10)
    assert model(torch.tensor([long])).last_hidden_state.shape[1] == 10


def test_a_prompt_or_a_pooler_is_never_silently_lost_or_made_up():
    tiny.with_pooling(tiny.saved(Path("model"), tiny.bert(hf.BertForMaskedLM)))
    prompts = b'{"prompts": {"query": "w1 "}, "default_prompt_name": "query"}'
    Path("model", PROMPTS).write_bytes(prompts)
    folder = folder_of(load("model").attachments | {"graph.json": b"{}", "own.py": b""})
    assert (folder[PROMPTS], folder.keys() & {"graph.json", "own.py"}) == (prompts, set())
    assert "'w1 ' before each text" in refuse(*command(*TEXT, "runtime=onnx"))
    assert "no weights for pooler" in refuse(*command(*TEXT, "output=pooler_output"))


def test_a_model_that_needs_its_own_code_is_refused_and_that_code_never_runs():
    tiny.saved(Path("model"), tiny.bert())
    Path("model/own.py").write_text("open('ran', 'w')")
    edit_config(model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})
    assert "runs no code from the Hub" in refuse(*command(*TEXT))
    edit_config(model_type="bert")
    assert "built by its own own.Model" in refuse(*command(*TEXT))
    assert not Path("ran").exists()


def test_a_file_names_only_a_model_class_and_no_kernel_to_fetch():
    model, batch = tiny.bert(), {"input_ids": torch.ones(1, 3, dtype=torch.long)}
    with pytest.warns(UserWarning, match="Unchecked"):
        state = bcdl.compress(model, batch, processor=tiny.tokenizer()).state

    def opened(**changes):
        config = json.dumps(json.loads(state.attachments["config.json"]) | changes).encode()
        forged = replace(state, attachments={"config.json": config})
        return bcdl.CompressedModel(file.encode(forged).content).to_torch()

    fetched = opened(attn_implementation="someone/kernel", _attn_implementation="someone/kernel")
    assert fetched.config._attn_implementation == model.config._attn_implementation
    with pytest.raises(bcdl.BcdlError, match="no model class pipeline"):
        opened(architectures=["pipeline"])


def test_mistakes_are_named():
    tiny.saved(Path("model"), tiny.bert())
    Path("images").mkdir()
    for n in range(2):
        Image.new("L", (4, 4)).save(f"images/{n}.png")
    images = "data=image_folder", "data.path=images"
    assert "Use data=text" in refuse(*command(*images))
    assert "Leave data.size out" in refuse(*command(*images, "data.size=8"))
    assert "needs data=text" in refuse(*command())
    assert "no valid config.json" in refuse(*command(*TEXT, name="images"))
    assert "Use `bcdl compress`" in refuse("train", "net=hub", "net.name=model", *TEXT)
    assert "needs a model's tokenizer" in refuse("train", *TEXT)
    edit_config(architectures=["BertForSequenceClassification"])
    assert "no weights for classifier" in refuse(*command(*TEXT))
    tiny.with_pooling(Path("model"), modules=("Transformer", "Pooling", "Dense"))
    assert "Pooling, Dense" in refuse(*command(*TEXT))


def test_a_wrong_name_is_told_from_a_missing_network(monkeypatch):
    assert "Check its spelling" in refuse(*command(*TEXT, name="no/such/folder"))

    def offline(name, file, **_):
        raise errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(files, "hf_hub_download", offline)
    assert "Cannot reach the Hugging Face Hub" in refuse(*command(*TEXT, name="some/model"))


def test_text_is_read_as_editors_save_it():
    def tokens(content):
        Path("other.txt").write_bytes(content)
        return [x["input_ids"].tolist() for x in text.load("other.txt").lines(tiny.tokenizer())]

    plain = "\n".join(tiny.lines())
    assert tokens(plain.replace("\n", " \r\n\r\n").encode("utf-8-sig")) == tokens(plain.encode())
    with pytest.raises(bcdl.BcdlError, match="no text in UTF-8"):
        tokens(plain.encode("utf-16"))
    with pytest.raises(bcdl.BcdlError, match="one example a line"):
        tokens(plain.replace("\n", " ").encode())


def test_some_lines_are_joined_for_an_embedder_and_none_is_used_twice():
    def examples(joins):
        batches = text.load("lines.txt", length=400).lines(tiny.tokenizer(), joins)
        return [row[row > 3].tolist() for batch in batches for row in batch["input_ids"]]

    Path("lines.txt").write_text("\n".join(tiny.lines(120, [3])))
    alone, joined = examples(False), examples(True)
    assert (len(alone), len(joined), len(joined[-1])) == (120, 16, 315)
    assert Counter(chain(*joined)) == Counter(chain(*alone))


def test_windows_are_pieces_of_the_text_and_each_starts_as_a_text_does():
    tokenizer, read = tiny.tokenizer(), text.load("lines.txt", length=9, limit=5)
    windows = [batch["input_ids"][0].tolist() for batch in read.windows(tokenizer)]
    assert [(len(window), window[0]) for window in windows] == [(9, 2)] * 5
    assert all(tokenizer.decode(window[1:]) in " ".join(tiny.lines()) for window in windows)


@pytest.mark.parametrize(
    ("mode", "expected"), [("mean", [1.5, 6.5]), ("cls", [1, 6]), ("lasttoken", [2, 7])]
)
def test_pooling_skips_padding_on_either_side(mode, expected):
    outputs = {"last_hidden_state": torch.arange(1.0, 9).view(2, 4, 1)}
    mask = torch.tensor([[1, 1, 0, 0], [0, 1, 1, 0]])
    assert Pooling(mode)(outputs, mask).ravel().tolist() == expected

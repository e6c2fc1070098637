"""`runtime=onnx`: the file's integers are what ONNX Runtime multiplies by."""

import os
import subprocess
import sys
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tiny_models as tiny
import torch
from command_line import refuse, slow, succeed
from onnx import helper, numpy_helper
from torch import nn

import bcdl
from bcdl.codec import file
from bcdl.compression.quantize import for_onnx
from bcdl.export.ort.stored import content_of
from bcdl.nets.hub.pooling import Pooling


def tokens(texts):
    return dict(tiny.tokenizer()(texts, padding=True, return_tensors="pt"))


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def run(small, inputs):
    session = small.to_onnxruntime()
    named = inputs if isinstance(inputs, dict) else {"input": inputs}
    return torch.from_numpy(session.run(None, {key: x.numpy() for key, x in named.items()})[0])


def missed(ours, theirs):
    assert ours.shape == theirs.shape
    return float((ours - theirs.detach()).norm() / theirs.detach().norm())


def kernels(small, tmp_path):
    """The ops that the runtime is left with, once it has fused what it can."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    small.to_onnxruntime(options)
    return Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)


@pytest.fixture(scope="module")
def embedder():
    batch = tokens(tiny.lines())
    options = {"task": "embedding", "output": Pooling(), "processor": tiny.tokenizer()}
    return bcdl.compress(tiny.bert(), batch, calibration=batch, runtime="onnx", bits=8, **options)


def test_batch_and_length_are_free_and_inputs_keep_their_names(embedder):
    assert embedder.to_onnxruntime().get_inputs()[0].shape == ["batch", "length"]
    for texts in (tiny.lines(1, [1]), tiny.lines(5, (2, 30), seed=3)):
        batch = tokens(texts)
        theirs = Pooling()(tiny.bert()(**batch), batch["attention_mask"])
        assert missed(run(embedder, batch), theirs) < 0.05


def test_the_graph_holds_the_files_very_integers(embedder, tmp_path):
    graph = onnx.load_from_string(content_of(embedder.stored)).graph
    held = [numpy_helper.to_array(x) for x in graph.initializer if len(x.dims) == 2]
    for name, layer in embedder.state.layers.items():
        values = layer.weights.values if "embeddings" in name else layer.weights.values.T
        assert np.abs(values).max() <= 64
        assert "pooler" in name or any(x.dtype == "i1" and np.array_equal(x, values) for x in held)
    found = kernels(embedder, tmp_path)
    assert found["DynamicQuantizeMatMul"] == 6
    assert (found["Attention"], found["Transpose"], found["SkipLayerNormalization"]) == (1, 0, 0)


def test_it_holds_no_local_path(embedder):
    assert not any(b".py" in content for content in embedder.attachments.values())


def test_it_runs_and_exports_without_torch(embedder, tmp_path):
    """In CI, that Python's venv has only what the docs tell a colleague to install."""
    python = os.environ.get("COLLEAGUE_PYTHON", sys.executable)
    embedder.save(tmp_path / "model.bcdl")
    code = """if 1:
        import sys
        sys.modules.update(torch=None, transformers=None, onnxscript=None)
        import bcdl.cli, numpy, tokenizers
        small = bcdl.load("model.bcdl")
        tokenizer = tokenizers.Tokenizer.from_str(small.attachments["tokenizer.json"].decode())
        text = tokenizer.encode("w1 w2")
        inputs = {"input_ids": [text.ids], "attention_mask": [text.attention_mask]}
        numpy.save("y.npy", small.to_onnxruntime().run(["embedding"], inputs)[0])
        assert not bcdl.cli.main(["inspect", "file=model.bcdl"])
        sys.exit(bcdl.cli.main(["export", "file=model.bcdl", "format=onnx", "out=out"]))
    """
    subprocess.run([python, "-c", code], cwd=tmp_path, check=True)
    assert (
        missed(torch.tensor(np.load(tmp_path / "y.npy")), run(embedder, tokens(["w1 w2"]))) < 1e-3
    )
    assert (tmp_path / "out/model.onnx").read_bytes() == content_of(embedder.stored)
    assert (tmp_path / "out/tokenizer.json").read_bytes() == embedder.attachments["tokenizer.json"]


def outside():
    tensor = numpy_helper.from_array(np.zeros(1, np.float32), "x")
    onnx.external_data_helper.set_external_data(tensor, "notes.txt")
    return helper.make_node("Constant", [], ["x"], value=tensor)


def branch(node):
    body = helper.make_graph([node], "body", [], [])
    return helper.make_node("If", ["c"], ["y"], then_branch=body, else_branch=body)


LIBRARY = helper.make_node("EPContext", [], ["x"], domain="com.microsoft")
LOCALE = helper.make_node("StringNormalizer", [], ["x"], locale="notes")


@pytest.mark.parametrize("node", [outside(), branch(outside()), LIBRARY, branch(LIBRARY), LOCALE])
def test_a_graph_that_names_a_file_or_a_library_is_refused(embedder, node):
    graph = onnx.load_from_string(embedder.attachments["graph.onnx"])
    graph.graph.node.append(node)
    attachments = {**embedder.attachments, "graph.onnx": graph.SerializeToString()}
    forged = file.encode(replace(embedder.state, attachments=attachments)).content
    with pytest.raises(bcdl.FormatError, match=r"outside file|standard ops"):
        bcdl.CompressedModel(forged).to_onnxruntime()


class Spiky(nn.Module):
    """One input of its second layer is far larger than the rest."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(24, 24), nn.Linear(24, 20)
        self.register_buffer("gain", torch.ones(24).index_fill(0, torch.tensor(3), 200))
        self.second.weight.data[:, 3] /= 20

    def forward(self, x):
        return self.second(self.first(x) * self.gain)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The file is much worse")
def test_the_check_counts_rounded_activations_and_smoothing_lessens_them(monkeypatch):
    x, options = normal(256, 24), {"weights_only": True, "runtime": "onnx", "bits": 8}

    def errors():
        small = bcdl.compress(Spiky(), x, calibration=x, allow_worse=True, **options)
        theirs, in_torch = Spiky()(x).detach(), small.load_into(Spiky())(x).detach()
        shares = ((y - theirs).square().mean(0) / theirs.var(0) for y in (run(small, x), in_torch))
        return small.check.file_error, *(100 * share.mean().item() for share in shares)

    smooth = errors()
    monkeypatch.setattr(for_onnx, "_OUTLYING", np.inf)
    checked, in_runtime, in_torch = errors()
    assert checked == pytest.approx(in_runtime, rel=0.5)
    assert in_runtime > 5 * max(in_torch, smooth[1])


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.stem[1].weight.data = torch.tensor([1, -1, 2, 0, 0.5, -2, 1, 1])
        self.stem[1].bias.data += 0.2
        self.block, self.head = nn.Conv2d(8, 8, 3, padding=1), nn.Linear(8, 5)

    def forward(self, x):
        x = self.stem(x)
        return self.head(
            nn.functional.adaptive_avg_pool2d((x + self.block(x)).relu(), 1).flatten(1)
        )


@pytest.mark.parametrize("weights_only", [False, slow(True)])
def test_convolutions_get_integer_kernels(weights_only, tmp_path):
    model, x = Residual().eval(), normal(128, 3, 10, 10)
    options = {"runtime": "onnx", "weights_only": weights_only, "bits": 8}
    small = bcdl.CompressedModel(bcdl.compress(model, x, calibration=x, **options).content)
    assert (small.runtime, small.weights_only) == ("onnx", weights_only)
    found = kernels(small, tmp_path)
    assert (found["QLinearConv"], found["QLinearAdd"], found["Conv"]) == (2, 1, 0)
    assert missed(run(small, x[:3]), model(x[:3])) < 0.02


def test_a_graph_file_fits_its_budget_with_its_ranges():
    model, x = Residual().eval(), normal(128, 3, 10, 10)
    small = bcdl.compress(model, x, calibration=x, runtime="onnx", max_bytes=700)
    assert 620 < small.nbytes <= 700
    assert small.program.ranges


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(64, 24)
        self.layer = nn.TransformerEncoderLayer(24, 2, 40, batch_first=True)

    def forward(self, input_ids, attention_mask):
        return self.layer(self.table(input_ids), src_key_padding_mask=attention_mask == 0)[:, 0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Unchecked")
def test_four_bits_take_the_runtimes_own_form(tmp_path):
    batch = tokens(tiny.lines())
    small = bcdl.compress(Encoder().eval(), batch, runtime="onnx", bits=4)
    found = kernels(small, tmp_path)
    assert (found["MatMulNBits"], found["GatherBlockQuantized"]) == (4, 1)
    assert missed(run(small, batch), small.load_into(Encoder())(**batch)) < 0.01


@pytest.mark.slow
def test_a_tied_language_model_in_bfloat16_by_one_command(tmp_path, monkeypatch):
    pytest.importorskip("transformers", "5")
    monkeypatch.chdir(tmp_path)
    tiny.saved(Path("model"), tiny.llama().bfloat16())
    Path("text.txt").write_text(" ".join(tiny.lines()))
    keys = "net=hub", "net.name=model", "data=text", "data.path=text.txt", "runtime=onnx", "bits=8"
    assert "format=onnx" in succeed("compress", *keys, "out=small")
    batch, small = tokens(tiny.lines(3, [20])), bcdl.load("small/model.bcdl")
    assert missed(run(small, batch), tiny.llama()(**batch).logits) < 0.1
    assert kernels(small, tmp_path)["DynamicQuantizeMatMul"] == 8
    tiny.saved(Path("model"), tiny.t5())
    assert "format=transformers" in refuse("compress", *keys, "out=other")


@pytest.mark.slow
def test_removed_heads_and_units_are_gone_from_the_graph(tmp_path):
    model, batch = tiny.bert(num_attention_heads=4), tokens(tiny.lines())
    options = {"output": "last_hidden_state", "max_compute": 0.4, "bits": 8, "allow_worse": True}
    with warnings.catch_warnings(action="ignore"):  # random weights have nothing to spare
        small = bcdl.compress(model, batch, calibration=batch, runtime="onnx", **options)
    narrow, other = small.load_into(model), tokens(tiny.lines(3, [2, 20]))
    real = other["attention_mask"].bool()
    assert missed(run(small, other)[real], narrow(**other).last_hidden_state[real]) < 0.05
    graph = onnx.load_from_string(content_of(small.stored)).graph
    sizes = {x.name: np.prod(x.dims) for x in graph.initializer}
    products = [sizes[x.input[1]] for x in graph.node if x.op_type == "DynamicQuantizeMatMul"]
    assert len(products) == 6
    assert sum(products) <= 0.4 * (4 * 32 * 32 + 2 * 32 * 64)
    assert kernels(small, tmp_path)["Attention"] == 1


class Mixed(nn.Module):
    """It shrinks a map of positions, as DINOv2 does, for an LSTM, which has no integer kernel."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.places = nn.Embedding(64, 16), nn.Parameter(torch.randn(1, 6, 6, 16))
        self.lstm, self.head = nn.LSTM(16, 16, batch_first=True), nn.Linear(16, 3)

    def forward(self, x):
        places = nn.functional.interpolate(self.places.permute(0, 3, 1, 2), 2, mode="bicubic")
        return self.head(self.lstm(self.table(x) + places.permute(0, 2, 3, 1)[0, 0, 0])[0][:, -1])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Unchecked")
def test_what_has_no_integer_kernel_runs_in_floats_beside_the_rest():
    small = bcdl.compress(Mixed().eval(), tokens(tiny.lines())["input_ids"], runtime="onnx")
    other = tokens(tiny.lines(3, [13]))["input_ids"]
    assert missed(run(small, other), Mixed()(other)) < 0.05


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


@pytest.mark.filterwarnings("ignore:Unchecked")
def test_mistakes_are_named():
    x, model = normal(4, 6), nn.Linear(6, 3)
    with pytest.raises(bcdl.BcdlError, match="bits=4 or bits=8"):
        bcdl.compress(model, x, runtime="onnx", bits=5)
    with pytest.raises(bcdl.BcdlError, match="Did you mean onnx"):
        bcdl.compress(model, x, runtime="onx")
    with pytest.raises(bcdl.BcdlError, match="again with runtime=onnx"):
        bcdl.compress(model, x, weights_only=True).to_onnxruntime()
    with pytest.raises(bcdl.BcdlError, match="a model that torch can export"):
        bcdl.compress(Branching(6, 3), x, runtime="onnx")

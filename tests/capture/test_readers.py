"""TFLite and ONNX files as torch modules, against those formats' own runtimes."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from command_line import refuse, succeed
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from tflite_files import RELU, RELU6, VALID, Lite, in_litert
from torch import nn
from torch.nn import functional

import bcdl
from bcdl.capture.lower import lower
from bcdl.graph import ops

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def batch(*shape):
    return np.random.default_rng(1).standard_normal((5, *shape), np.float32)


def read(path, x):
    with torch.no_grad():
        found = bcdl.read_model(path)(torch.from_numpy(x))
    return [y.numpy() for y in (found if isinstance(found, tuple) else [found])]


def keras_cnn(step=None):
    net = Lite(10, 8, 3, step=step)
    x = net.conv(0, 4, 3, 3, 3, stride=2)
    y = net.conv(x, 1, 3, 3, 4, depthwise=True, then=RELU6)
    x = net.pool("MAX", net.op("ADD", [x, y], "Add", fusedActivationFunction=1), 2, 2)
    net.dense(net.op("RESHAPE", [x, net.ints(-1, 24)]), 3, 24)
    return net


@pytest.mark.parametrize(("step", "tolerance"), [(None, 1e-5), (0.05, 0.15)])
def test_a_keras_cnn_gives_what_litert_gives_and_has_no_transposes(step, tolerance, tmp_path):
    path, x = keras_cnn(step).save(tmp_path / "m.tflite"), batch(10, 8, 3)
    np.testing.assert_allclose(read(path, x), in_litert(path, x), atol=tolerance)
    program = lower(bcdl.read_model(path), torch.from_numpy(x))
    assert program.signature.shape == (10, 8, 3)
    moves = [i for i, (op, _) in enumerate(program.nodes) if isinstance(op, ops.Permute)]
    assert all(index < program.entry for index in moves)  # only the input is read in another order


def test_a_relu_that_only_a_tflite_grid_holds_is_put_back_and_none_is_doubled(tmp_path):
    def ending_in(then):
        net = Lite(6, 6, 3, step=0.05)
        pooled = net.pool("MAX", y := net.conv(0, 4, 3, 3, 3, then=then), 2, 2)
        net.tensors[y].quantization.zeroPoint = net.tensors[pooled].quantization.zeroPoint = [-128]
        return net.save(tmp_path / f"{then}.tflite")

    x = batch(6, 6, 3)
    for path in map(ending_in, (0, RELU)):
        np.testing.assert_allclose(read(path, x), in_litert(path, x), atol=0.15)
        program = lower(bcdl.read_model(path), torch.from_numpy(x))
        assert sum(isinstance(op, ops.Activation) for op, _ in program.nodes) == 1


def test_the_other_ops_of_tflite(tmp_path):
    net = Lite(7, 6, 4)
    x = net.op("HARD_SWISH", [net.conv(0, 1, 2, 2, 8, depthwise=True, then=0)])
    mean = net.op("MEAN", [x, net.ints(1, 2)], "Reducer", keepDims=True)
    x = net.op("MUL", [x, net.op("LOGISTIC", [net.conv(mean, 8, 1, 1, 8)])], "Mul")
    x = net.pool("AVERAGE", net.pool("MAX", net.pool("AVERAGE", x, 2, 1), 3, 2), 2, 2)
    size, halves = net.ints(4, 6), {"halfPixelCenters": True}
    near = net.op("RESIZE_NEAREST_NEIGHBOR", [x, size], "ResizeNearestNeighbor", **halves)
    smooth = net.op("RESIZE_BILINEAR", [x, size], "ResizeBilinear", **halves)
    x = net.op("CONCATENATION", [near, smooth], "Concatenation", axis=-1)
    x = net.op("PAD", [x, net.ints((0, 0), (1, 0), (0, 2), (1, 0))])
    x = net.op("SUB", [x, net.tensor([17], batch(17)[0])], "Sub")
    bounds = net.ints(0, 1, 0, 0), net.ints(0, 0, -2, 0), net.ints(1, 1, 2, 1)
    x = net.op("STRIDED_SLICE", [x, *bounds], "StridedSlice", endMask=0b1011, shrinkAxisMask=0b10)
    x = net.conv(net.op("EXPAND_DIMS", [x, net.ints(1)]), 5, 1, 2, 17, padding=VALID)
    scores = net.op("SOFTMAX", [net.dense(x, 3, 10)], "Softmax", beta=2.0)
    path, x = net.save(tmp_path / "m.tflite", scores, smooth), batch(7, 6, 4)
    for ours, theirs in zip(read(path, x), in_litert(path, x), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert lower(bcdl.read_model(path), torch.from_numpy(x)).output_shapes == ((3,), (4, 6, 8))


def test_what_cannot_be_read_is_refused_by_name(tmp_path):
    lacking, differing, mixing = Lite(4), Lite(3, 3, 1), Lite(4)
    lacking.op("COS", [lacking.op("SIN", [0])])
    differing.op("RESIZE_BILINEAR", [0, differing.ints(6, 6)], "ResizeBilinear")
    mixing.op("TRANSPOSE", [0, mixing.ints(1, 0)])
    for net, cause in [
        (lacking, "lacks these of its ops: COS, SIN"),
        (differing, "RESIZE_BILINEAR, op 1: .* differs from LiteRT"),
        (mixing, "mixes the examples"),
    ]:
        with pytest.raises(bcdl.BcdlError, match=cause):
            bcdl.read_model(net.save(tmp_path / "m.tflite"))


@pytest.mark.parametrize("name", ["m.tflite", "m.onnx", "m.h5"])
@pytest.mark.parametrize("length", [0, 40, 600])
def test_a_file_that_is_cut_off_or_of_another_kind_is_named(name, length, tmp_path):
    content = keras_cnn().save(tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[:length])
    with pytest.raises(bcdl.BcdlError, match=name):
        bcdl.read_model(tmp_path / name)


class Mobile(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.Hardswish(), nn.BatchNorm2d(8))
        self.wise = nn.Sequential(nn.Conv2d(8, 8, 4, padding="same", groups=8), nn.ReLU6())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.along, self.head = nn.Conv1d(8, 6, 3, dilation=2), nn.Linear(6, 3)

    def forward(self, x):
        x = self.stem(functional.pad(x, (1, 0, 0, 1), "reflect"))
        x = functional.max_pool2d(x + self.wise(x) * self.gate(x), 2, ceil_mode=True)
        a, b = functional.interpolate(x, scale_factor=2).chunk(2, 1)
        x = torch.cat([functional.avg_pool2d(b, 3, 1, 1), 1 - a], 1)[..., 1:]
        x = self.along(x.reshape(x.size(0), 8, -1)).transpose(1, 2)
        return self.head(x.mean(1)).softmax(1), self.head(x)[:, -1]


def exported(net, x, path, **options):
    torch.onnx.export(net.eval(), (torch.from_numpy(x[:1]),), path, dynamo=False, **options)
    return path


@pytest.mark.parametrize("opset", [11, 18])
def test_onnx_gives_what_its_torch_model_gave(opset, tmp_path):
    net, x = Mobile(), batch(3, 9, 9)
    free = {"input_names": ["x"], "dynamic_axes": {"x": [0]}, "opset_version": opset}
    path = exported(net, x, tmp_path / "m.onnx", **free)
    for ours, theirs in zip(read(path, x), net(torch.from_numpy(x)), strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-5)
    assert len(lower(bcdl.read_model(path), torch.from_numpy(x)).layers) == 6


@pytest.mark.parametrize(
    "middle",
    [
        [nn.ReLU()],
        [nn.AvgPool2d(1), nn.ReLU()],
        [nn.InstanceNorm2d(4), nn.ReLU()],
        [nn.InstanceNorm2d(4), nn.Hardtanh()],
    ],
)
def test_quantised_onnx_keeps_the_relus_that_its_quantiser_dropped(middle, tmp_path):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 4, 3), *middle, nn.Flatten(), nn.Linear(16, 3))
    x, path = batch(3, 4, 4), tmp_path / "q.onnx"

    class Reader(CalibrationDataReader):
        feeds = iter([{"x": example[None]} for example in x])

        def get_next(self):
            return next(self.feeds, None)

    floats = exported(net, x, tmp_path / "m.onnx", input_names=["x"])
    quantize_static(floats, path, Reader(), per_channel=True, reduce_range=True)
    assert not {"Relu", "Clip"} & {node.op_type for node in onnx.load(path).graph.node}
    session = onnxruntime.InferenceSession(path)
    theirs = np.concatenate([session.run(None, {"x": example[None]})[0] for example in x])
    np.testing.assert_allclose(read(path, x)[0], theirs, atol=0.03)


def test_onnx_of_no_fixed_size_or_with_a_lacking_op_is_refused(tmp_path):
    free = {"input_names": ["x"], "dynamic_axes": {"x": [0, 2]}}
    with pytest.raises(bcdl.BcdlError, match="'x' has no fixed shape"):
        bcdl.read_model(exported(nn.Conv1d(2, 2, 1), batch(2, 4), tmp_path / "m.onnx", **free))
    with pytest.raises(bcdl.BcdlError, match="ops: ConvTranspose"):
        bcdl.read_model(exported(nn.ConvTranspose1d(2, 2, 1), batch(2, 4), tmp_path / "m.onnx"))


@pytest.mark.slow
def test_the_commands_start_from_a_tflite_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = keras_cnn().save(Path("m.tflite"))
    x = np.random.default_rng(0).integers(0, 256, (300, 10, 8, 3), np.uint8)
    (logits,) = in_litert(path, x / 64 - 2)
    y = (logits - logits.mean(0)).argmax(1)
    np.savez("d.npz", x_train=x, y_train=y, x_test=x[:20], y_test=y[:20])
    given = ["init=m.tflite", "data=npz", "data.path=d.npz", "pixels.scale=64", "pixels.mean=2"]
    succeed("compress", *given, "bits=8", "tune.epochs=0", "out=small")
    small = bcdl.load("small/model.bcdl")
    assert not any(isinstance(op, ops.Permute) for op, _ in small.program.nodes)
    np.testing.assert_allclose(small.predict(x), logits, atol=0.1)
    succeed("train", *given, "train.epochs=1", "out=trained")
    succeed("eval", "run=trained")
    assert "brings its own net" in refuse("compress", *given, "net=mlp")
    assert "(10, 8, 3)" in refuse("compress", "init=m.tflite", "data=mnist")

"""Each export is compared with its file, and one that misses is not written."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from command_line import refuse, save_data, succeed, tiny
from programs import Builder, several_ports, small_lenet
from test_integer_c import hard_inputs, in_c
from test_integer_scales import normal, scaled

import bcdl
from bcdl.codec.file import encode, with_check
from bcdl.export import c, onnx, pt2
from bcdl.export.c import literals
from bcdl.graph import ops
from bcdl.graph.program import Signature
from bcdl.graph.ranges import with_ranges
from bcdl.tasks.check import Check
from bcdl.tasks.task import Task


def file_of(program):
    return bcdl.CompressedModel(encode(program).content)


def tanh_net():
    b = Builder(Signature((3,)))
    x = scaled(b, 0, [1e-4, 1, 50], [-10, 0, 0])  # the probes must not saturate it
    b.add(ops.Activation("tanh"), b.dense(x, 4, density=1))
    return b.program()


@pytest.mark.parametrize("module", [c, onnx, pt2])
def test_an_export_says_what_it_was_compared_on(module, tmp_path):
    check = module.write(several_ports(), tmp_path).check
    assert "gives its file's outputs up to round-off, on 16 random inputs" in check


def break_onnx(patch):
    patch.setitem(onnx._ACTIVATIONS, "tanh", ("Softsign", {}))


def break_torch(patch):
    patch.setitem(bcdl.capture.module._ACTIVATIONS, "tanh", lambda x: x.clamp(-1, 1))


def break_c(patch):
    patch.setattr(literals, "real", lambda value: f"{value * 1.02:e}f")


@pytest.mark.parametrize(
    ("kind", "damage"), [("onnx", break_onnx), ("torch", break_torch), ("c", break_c)]
)
def test_an_export_that_misses_leaves_the_earlier_one(kind, damage, tmp_path, monkeypatch):
    def written():
        return {path: path.read_bytes() for path in Path("out").glob("model.*")}

    monkeypatch.chdir(tmp_path)
    file_of(tanh_net()).save("m.bcdl")
    export = ["export", "file=m.bcdl", f"format={kind}", "out=out", "overwrite=true"]
    assert "up to round-off" in succeed(*export)
    earlier = written()
    damage(monkeypatch)
    assert "much worse than its file" in refuse(*export)
    assert written() == earlier
    assert "much worse than its file" in succeed(*export, "allow_worse=true")
    assert written() != earlier


def test_float_c_is_called_unchecked_where_there_is_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert c.write(tanh_net(), tmp_path).check.startswith("Unchecked")


def test_a_file_that_is_worse_is_exported_only_on_request(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    content = with_check(encode(small_lenet()).content, Check("worse", 100, True, 4.0, 76.0))
    Path("m.bcdl").write_bytes(content)
    assert "allow_worse=true" in refuse("export", "file=m.bcdl", "out=out")
    assert not Path("out/model.onnx").exists()
    model, x = bcdl.load("m.bcdl"), np.random.default_rng(0).uniform(0, 255, (16, 28, 28))
    with pytest.raises(bcdl.WorseError, match=r"much worse than its model.*allow_worse"):
        model.to_integer(x)
    assert model.to_integer(x, allow_worse=True).flash
    said = succeed("export", "file=m.bcdl", "out=out", "allow_worse=true")
    assert "The file is much worse than its model" in said


def a_map_of_unlike_channels(ratio):
    """Its second output reads only a channel that is so much smaller than the first."""
    b = Builder(Signature((2, 4, 4)))
    x = b.relu(scaled(b, b.conv(0, 2, (3, 3), weights={"density": 1}), [ratio, 1], [0, 1]))
    b.add(ops.Pool("average", (2, 2), (2, 2)), x)
    return replace(b.program(), task=Task("regression")), normal(2, 4, 4)


def test_maps_get_16_bits_where_8_would_lose_an_output(tmp_path):
    program, x = a_map_of_unlike_channels(256)
    firmware, exact = file_of(program).to_integer(x), file_of(program).predict(x)
    assert "16-bit activations is close to its file, on 200 examples" in str(firmware.check)
    twin = firmware.twin
    assert (np.abs(twin.predict(x) - exact) < 0.1 * exact.std(0)).all()
    inputs = hard_inputs(twin)
    np.testing.assert_array_equal(
        in_c(firmware, inputs, tmp_path), twin.predict_int(inputs).ravel()
    )
    program, x = a_map_of_unlike_channels(1)
    assert file_of(program).to_integer(x).twin.kind == np.uint8


@pytest.mark.parametrize(("ratio", "stored"), [(256, True), (2**17, False)])
def test_integer_c_that_misses_is_an_error_that_holds_it(ratio, stored):
    program, x = a_map_of_unlike_channels(ratio)
    model = file_of(with_ranges(program, x) if stored else program)
    with pytest.raises(bcdl.WorseError, match=r"much worse than its file.*float C") as caught:
        model.to_integer(x)
    accepted = model.to_integer(x, allow_worse=True)
    assert accepted.check == caught.value.model.check
    assert accepted.check.verdict == "worse"


def test_integer_c_is_measured_on_the_data_of_its_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    succeed("run", *tiny(save_data("d.npz")), "max_flash=900", "out=job")
    export = ["export", "file=job/model.bcdl", "format=c", "integer=true"]
    assert "The integer C is close to its file" in succeed(*export, "out=a")
    Path("d.npz").unlink()
    assert "Unchecked: there was no data to compare the integer C" in succeed(*export, "out=b")


def test_integer_c_is_measured_on_inputs_without_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    b = Builder(Signature((5,)))
    b.dense(b.relu(b.dense(0, 8)), 2)
    file_of(b.program()).save("m.bcdl")
    np.savez("d.npz", x_train=normal(5))
    said = succeed(
        "export", "file=m.bcdl", "format=c", "integer=true", "data=npz", "data.path=d.npz"
    )
    assert "The integer C is close to its file" in said

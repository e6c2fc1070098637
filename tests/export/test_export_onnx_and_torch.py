import json
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx as onnx_format
import pytest
import torch
from programs import NAMES, Builder, every_op, inputs_for, residual, several_ports, small_lenet
from runtimes import open_session

from bcdl.export import c, onnx, pt2
from bcdl.export.footprint import narrowest
from bcdl.graph import ops
from bcdl.graph.interpreter import predict
from bcdl.graph.program import Column, Signature
from bcdl.tasks.task import Task


def test_onnx_copied_elsewhere_alone_runs_at_any_batch_size(tmp_path):
    program = residual()
    footprint = onnx.write(program, tmp_path / "export")
    assert list((tmp_path / "export").iterdir()) == footprint.files
    copy = shutil.copy(tmp_path / "export/model.onnx", tmp_path / "copy.onnx")
    shutil.rmtree(tmp_path / "export")
    assert footprint.flash == copy.stat().st_size

    session = open_session(copy)
    for batch in (1, 2, 257):
        x = inputs_for(program, batch)
        [logits] = session.run(None, {"input": x})
        np.testing.assert_allclose(logits, predict(program, x), atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == list(NAMES)


def test_exports_carry_the_task_and_the_features(tmp_path):
    b = Builder(Signature((3,), columns=(Column("age"), Column("town", ("Ely", "é")))))
    b.dense(0, 1)
    program = replace(b.program(), task=Task("binary", ("no", "yes"), probabilities=True))
    extra = dict.fromkeys(["task", "feature_names", "class_names"], "")
    torch.export.load(*pt2.write(program, tmp_path).files, extra_files=extra)
    session = open_session(*onnx.write(program, tmp_path).files)
    for found in (extra, session.get_modelmeta().custom_metadata_map):
        assert {key: json.loads(text) for key, text in found.items()} == {
            "class_names": ["no", "yes"],
            "feature_names": ["age", "town=Ely", "town=é"],
            "task": {
                "kind": "binary",
                "names": ["no", "yes"],
                "probabilities": True,
                "last_axis": False,
            },
        }


@pytest.mark.parametrize("module", [c, onnx, pt2])
def test_no_export_names_a_folder_of_this_machine(module, tmp_path):
    files = module.write(residual(), tmp_path).files
    contents = [path.read_bytes() for path in files]
    if module is pt2:
        with zipfile.ZipFile(*files) as archive:
            contents += map(archive.read, archive.namelist())
    for folder in (tmp_path, Path(c.__file__).parents[2], Path(torch.__file__).parent):
        assert not any(str(folder).encode() in content for content in contents)


def test_exports_say_which_keyword_each_input_is(tmp_path):
    program = several_ports()
    program = replace(program, keywords=tuple("abcd"[: len(program.input_shapes)]))
    session = open_session(*onnx.write(program, tmp_path).files)
    found = session.get_modelmeta().custom_metadata_map["input_keywords"]
    assert tuple(json.loads(found)) == program.keywords
    assert 'input_2 is the model\'s argument "b"' in c.write(program, tmp_path).files[1].read_text()


@pytest.mark.parametrize(
    ("activation", "apart"),
    [
        (("hardswish",), True),
        (("mish",), True),
        (("leaky_relu", (-0.5,)), True),
        (("tanh",), False),
    ],
)
def test_an_activation_that_dips_is_kept_from_its_max_pool(activation, apart, tmp_path):
    """OpenVINO would swap the two."""
    b = Builder(Signature((3, 8, 8)))
    pooled = b.add(ops.Pool("max", (2, 2), (2, 2)), b.conv(0, 8, (3, 3)))
    b.conv(b.add(ops.Activation(*activation), pooled), 2, (1, 1))
    [path] = onnx.write(b.program(), tmp_path).files
    kinds = [node.op_type for node in onnx_format.load(path).graph.node]
    assert (kinds[kinds.index("MaxPool") + 1] == "Max") == apart


def test_onnx_follows_the_standard(tmp_path):
    [path] = onnx.write(every_op(), tmp_path).files
    onnx_format.checker.check_model(path, full_check=True)


@pytest.mark.parametrize(("largest", "width"), [(127, 1), (1000, 2)])
def test_onnx_stores_integer_weights(largest, width, tmp_path):
    b = Builder(Signature((100,)))
    b.dense(0, 100, largest=largest)
    footprint = onnx.write(b.program(), tmp_path)
    assert 0 < footprint.flash - 10_000 * width < 1000
    assert footprint.ram == 4 * (10_100 + 200)
    assert "estimate" in footprint.note


def test_onnxruntime_dequantises_when_it_loads(tmp_path):
    [path] = onnx.write(small_lenet(), tmp_path).files
    open_session(path, optimised=tmp_path / "loaded.onnx")
    stored, loaded = (
        [node.op_type for node in onnx_format.load(file).graph.node]
        for file in (path, tmp_path / "loaded.onnx")
    )
    assert stored.count("Cast") == 2 * 4  # by way of int32, which OpenVINO folds too
    assert "Cast" not in loaded
    assert loaded.count("Mul") <= 1  # the scaling of pixels


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([0, 255], "uint8"),
        ([0, 256], "uint16"),
        ([-128, 127], "int8"),
        ([-1, 128], "int16"),
        ([-129, 0], "int16"),
        ([-32767, 32767], "int16"),
        ([0, 65536], "uint32"),
    ],
)
def test_narrowest_type(values, kind):
    narrow = narrowest(np.array(values))
    assert (narrow.dtype, narrow.tolist()) == (kind, values)


@pytest.mark.slow
def test_pt2_loads_without_bcdl_at_any_batch_size(tmp_path):
    program = residual()
    pt2.write(program, tmp_path)
    x = inputs_for(program, 70)
    np.savez(tmp_path / "case.npz", x=x, logits=predict(program, x), names=json.dumps(NAMES))
    script = """
import sys
sys.modules["bcdl"] = None
import numpy, torch
case, extra = numpy.load("case.npz"), {"class_names": ""}
model = torch.export.load("model.pt2", extra_files=extra).module()
for batch in (1, 2, 70):
    logits = model(torch.tensor(case["x"][:batch])).numpy()
    numpy.testing.assert_allclose(logits, case["logits"][:batch], atol=1e-4)
assert extra["class_names"] == case["names"]
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)

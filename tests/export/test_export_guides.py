"""The examples in the docs, and the two scripts that measure exports."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from programs import every_op, residual, small_lenet
from small_nets import examples, measured

import bcdl
from bcdl.codec.file import encode
from bcdl.export import onnx, pt2

ROOT = Path(__file__).parents[2]
needs_arm = pytest.mark.skipif(not shutil.which("arm-none-eabi-gcc"), reason="needs Arm's gcc")


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    Path("model.bcdl").write_bytes(encode(small_lenet()).content)
    return bcdl.load("model.bcdl")


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def shell(commands):
    return subprocess.check_output(["bash", "-ec", commands], text=True)


def table_of(script, arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    runpy.run_path(str(ROOT / "scripts" / script), run_name="__main__")
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    return [row.strip("| ").split(" | ") for row in rows[1:]]


def test_export_page(model):
    onnx.write(model.program, Path("deploy"))
    pt2.write(model.program, Path("deploy"))
    *runtimes, from_python = blocks("export.md", "python")
    assert len(runtimes) == 2
    for example in runtimes:
        exec(example, scope := {})
        np.testing.assert_allclose(scope["logits"], model.predict(np.zeros((5, 784))), atol=1e-4)
    exec(from_python, {})
    assert "digits_predict" in Path("firmware/model.h").read_text()


@pytest.mark.slow
def test_microcontroller_guide(model):
    Path("model.bcdl").write_bytes(encode(measured(model.program)).content)
    np.save("images.npy", examples(model.program).astype(np.uint8))
    exec(*blocks("microcontroller.md", "python"), scope := {})
    export, on_this_machine, for_cortex_m = blocks("microcontroller.md", "bash")
    shell(export)
    Path("demo.c").write_text(*blocks("microcontroller.md", "c"))
    stroke = np.zeros((1, 28, 28))
    stroke[0, 4:24, 13:15] = 255
    assert int(shell(on_this_machine)) == scope["firmware"].twin.predict(stroke).argmax()
    if shutil.which("arm-none-eabi-gcc"):
        assert "bss" in shell(for_cortex_m)


@pytest.mark.slow
@needs_arm
def test_runs_on_a_cortex_m(tmp_path, monkeypatch, capsys):
    paths = {tmp_path / f"{build.__name__}.bcdl": build() for build in (every_op, residual)}
    for path, program in paths.items():
        path.write_bytes(encode(program).content)
    options = ["--examples=1", "--float", "--core=cortex-m4"]
    rows = table_of("firmware.py", [*map(str, paths), *options], monkeypatch, capsys)
    assert [row[0] for row in rows] == ["every_op", "residual"]


@pytest.mark.parametrize("record", ["mnist_firmware", "lenet5_smallest", "spoken_digits"])
def test_a_record_has_its_documented_figures(record):
    page = (ROOT / "docs/microcontroller.md").read_text(encoding="utf-8")
    [row] = re.findall(rf"^\| \[`{record}`\]\S+ \| (.*) \|$", page, re.MULTILINE)
    error, flash, ram, _ = (float(re.sub("[,%]", "", cell)) for cell in row.split(" | "))
    with np.load(Path(bcdl.__file__).parent / "data/mnist.npz") as mnist:
        images = None if record == "spoken_digits" else mnist["x_train"][:1024]
        firmware = bcdl.load(ROOT / f"docs/results/{record}.bcdl").to_integer(images)
        if record == "mnist_firmware":  # the others need data, or ranges, that no file holds
            wrong = firmware.twin.predict_int(mnist["x_test"]).argmax(1) != mnist["y_test"]
            assert 100 * wrong.mean() == pytest.approx(error)
    assert flash <= firmware.flash <= 1.05 * flash
    assert ram <= firmware.ram <= 1.05 * ram


def test_latency_is_compared_with_the_full_lenet(model, monkeypatch, capsys):
    rows = table_of("latency.py", ["model.bcdl", "--rounds=1"], monkeypatch, capsys)
    expected = ["model", "LeNet-5", "2,293,000", f"{model.macs:,}"]
    assert [row[:5] for row in rows] == [[*expected, "1"], [*expected, "256"]]

"""`max_compute` in the commands, their report, and the benchmark."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
from command_line import call, read, save_data, slow, succeed
from safetensors.torch import save_file

import bcdl
from bcdl.compression.finetune.recover import Recovering

NET = """
from torch import nn

def net(*_, **__):
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3)).eval()
"""


@pytest.mark.parametrize("weights_only", [slow(False), True])
def test_a_run_narrows_resumes_and_reports_what_was_kept(weights_only, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = "data=npz", f"data.path={save_data(tmp_path / 'data.npz')}", "model=none"
    keys += "train.epochs=4", "tune.epochs=2", f"weights_only={weights_only}", "allow_worse=true"
    keys += ("max_compute=0.2",)
    printed = succeed("run", *keys, "out=job")
    record, content = read(Path("job/compress.json")), Path("job/model.bcdl").read_bytes()
    shapes = [(layer["shape"], layer["dense_shape"]) for layer in record["layers"]]
    kept, whole = np.prod(shapes, 2).sum(0)
    assert record["speed"]["share"] == pytest.approx(kept / whole)
    assert kept <= 0.2 * whole
    assert f"It keeps {kept / whole:.1%} of the multiply-adds" in printed

    def finish(self, *terms, original=Recovering.finish):
        if self.done:
            raise KeyboardInterrupt
        return original(self, *terms)

    with monkeypatch.context() as patch:
        patch.setattr(Recovering, "finish", finish)
        assert call("run", *keys, "out=stopped").status
    assert Path("stopped/recovering.pt").exists()
    succeed("run", "resume=stopped")
    assert Path("stopped/model.bcdl").read_bytes() == content

    succeed("report", "runs=job", "out=page")
    page = Path("page/report.html").read_text("utf-8")
    assert '{} × {} <span class="quiet">of 300 × 36'.format(*shapes[0][0]) in page  # noqa: RUF001
    assert "x as fast" in page


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_benchmark_runs_every_arm_within_the_budget(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    monkeypatch.chdir(tmp_path)
    faster, defined = importlib.import_module("faster"), {}
    Path("net.py").write_text(NET)
    exec(NET, defined)
    save_file(defined["net"]().state_dict(), "net.safetensors")
    x, y = np.random.default_rng(0).integers(0, 256, (128, 8, 8, 3), np.uint8), np.arange(128) % 3
    np.savez("data.npz", x_train=x, y_train=y, x_test=x, y_test=y)

    arms = [f"{arm}:max_compute=0.5,epochs=2" for arm in faster.ARMS]
    sources = "--net", "net.py:net", "--weights", "net.safetensors", "--figure", "faster.svg"
    monkeypatch.setattr(sys, "argv", ["", "report", ".", "resnet8", "data.npz", *arms, *sources])
    faster.main()
    whole = 36 * 16 * 27 + 16 * 16 * 144 + 48
    assert [bcdl.load(p).macs <= whole / 2 for p in Path("resnet8").iterdir()] == [True] * 3
    assert capsys.readouterr().out.count("epochs=2 |") == 3
    assert "Bayesian scales, tuned" in Path("faster.svg").read_text()

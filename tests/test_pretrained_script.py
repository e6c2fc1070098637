"""scripts/pretrained.py, on a tiny stand-in for ResNet-8. NNCodec and Hugging Face are not run."""

import importlib
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

NET = """
from torch import nn

def net():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)
    return nn.Sequential(*layers).eval()
"""


@pytest.mark.filterwarnings("ignore:Unchecked")
def test_it_scores_real_files_and_reports_them(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    monkeypatch.chdir(tmp_path)
    driver, worker = map(importlib.import_module, ["pretrained", "pretrained_models"])

    def call(script, *arguments):
        monkeypatch.setattr(sys, "argv", ["script", *map(str, arguments)])
        with torch.enable_grad():
            script.main()

    Path("net.py").write_text(NET)
    torch.manual_seed(0)
    net = runpy.run_path("net.py")["net"]()
    net[1].running_mean.normal_(0, 20)
    net[1].running_var.uniform_(100, 900)
    save_file(net.state_dict(), "net.safetensors")
    images = np.random.default_rng(0).integers(0, 256, (200, 4, 4, 3), np.uint8)
    inputs = torch.tensor(images).permute(0, 3, 1, 2).float()
    logits = net(inputs)
    np.savez("data.npz", x_train=images, x_test=images, y_test=logits.argmax(1).numpy())
    worker.fold_statistics(net)
    torch.testing.assert_close(net(inputs), logits)

    monkeypatch.setattr(driver.subprocess, "run", lambda words, **_: call(worker, *words[2:]))
    settings = "float", "nearest:step=0.1", "nearest:step=15,weights_only=true", "bcdl"
    sources = "--net", "net.py:net", "--weights", "net.safetensors"
    call(driver, "run", "results.json", "resnet8", "data.npz", *settings, *sources)
    exact, fine, coarse, calibrated = json.loads(Path("results.json").read_text())
    assert exact["quality"] == 100
    assert coarse["quality"] < 95 < fine["quality"]
    assert calibrated["quality"] > 90
    assert calibrated["bytes"] < fine["bytes"]

    capsys.readouterr()
    call(driver, "report", "results.json", "--figure", "sizes.svg")
    assert f"| Nearest rounding | step=0.1 | {fine['bytes']:,} |" in capsys.readouterr().out
    assert "ResNet-8" in Path("sizes.svg").read_text()

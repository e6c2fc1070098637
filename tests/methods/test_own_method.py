from pathlib import Path

import pytest
import torch
from command_line import follow, read, refuse, save_data, tiny
from torch import nn

import bcdl
from bcdl.methods.convert import method_named


def test_the_guide_works_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    keys = [*tiny(save_data(tmp_path / "data.npz")), "train.epochs=25"]
    follow("own-method.md", *keys, "train.kl_weight=0.1", "tune.epochs=0", "step=1")
    record = read(Path("outputs/own/l0/compress.json"))
    assert record["test_error"] < 10
    assert record["estimated_rates"]["pruning"] > 2
    (page,) = Path("outputs").glob("*/report.html")
    assert all(words in page.read_text("utf-8") for words in (">L0<", "that the gate is shut"))
    for source, cause in (
        ("gates.py:gate", "subclass"),
        ("gates.py:Lo", "no class"),
        ("x", "FILE"),
    ):
        assert cause in refuse("train", *keys, "model=custom", f"model.source={source}")


@pytest.mark.parametrize("method", ["bayes_compression", "fast_dropout"])
def test_built_in_methods_pass_the_check(method):
    bcdl.check_method(method_named(method))


class Good(bcdl.GaussianLayer):
    def kl(self):
        return -self.log_var.sum()


class VarianceForDeviation(Good):
    def sample(self, x):
        return self.product(
            x, self.weight + self.log_var.exp() * torch.randn_like(self.weight), self.bias
        )


class UnscaledMask(bcdl.NoisyLayer):
    def sample(self, x):
        return self.product(x * (torch.rand_like(x) < 0.8), self.weight, self.bias)


class Unused(Good):
    def __init__(self, layer, shape=(1,)):
        super().__init__(layer)
        self.extra = nn.Parameter(torch.zeros(shape))


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        (VarianceForDeviation, {}, "has the variance"),
        (UnscaledMask, {}, "has the mean"),
        (Unused, {}, "extra gets no finite gradient"),
        (Unused, {"shape": (3,)}, "first axis"),
    ],
)
def test_the_check_names_what_is_wrong(kind, options, cause):
    with pytest.raises(bcdl.BcdlError, match=cause):
        bcdl.check_method(kind, **options)

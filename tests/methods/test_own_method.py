from pathlib import Path

import numpy as np
import pytest
import torch
from command_line import follow, read, refuse, save_data, succeed, tiny
from torch import nn

import bcdl
from bcdl.methods.convert import method_named
from bcdl.training.metrics import evaluating
from bcdl.training.narrow import narrowed


@pytest.mark.slow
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


def test_runs_of_an_edited_method_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = [*tiny(save_data(tmp_path / "data.npz")), "model=custom", "model.source=mine.py:Mine"]
    code = "import bcdl\nclass Mine(bcdl.GaussianLayer):\n  def kl(s): return -{} * s.log_var.sum()"
    for seed, factor in enumerate((1, 50, 50)):
        Path("mine.py").write_text(code.format(factor))
        succeed("train", *keys, "train.epochs=1", f"seed={seed}", f"out=runs/{seed}")
    assert "model.source has changed" in succeed("eval", "run=runs/0", "out=old")
    assert "changed" not in succeed("eval", "run=runs/1", "out=new")
    succeed("report", "runs=runs", "out=report")
    assert Path("report/results_summary.tex").read_text().count("Mine model.source\\_hash=") == 2


def test_a_subclass_trains_with_its_own_kl():
    class Stronger(method_named("bayes_compression")):
        def kl(self):
            return 100 * super().kl()

    net = nn.Sequential(nn.Linear(3, 7), nn.Linear(7, 2))
    usual, stronger = (bcdl.convert(net, kind) for kind in ("bayes_compression", Stronger))
    torch.testing.assert_close(bcdl.kl(stronger), 100 * bcdl.kl(usual))


def test_noisy_evaluation_reaches_a_methods_own_modules():
    class Dropping(bcdl.NoisyLayer):
        def __init__(self, layer):
            super().__init__(layer)
            self.drop = nn.Dropout()

        def sample(self, x):
            return self.product(self.drop(x), self.weight, self.bias)

    model, x = bcdl.convert(nn.Linear(30, 7), Dropping).eval(), torch.ones(4, 30)
    with evaluating(model, noisy=True):
        assert not torch.equal(model(x), model(x))
    assert not model.drop.training


@pytest.mark.parametrize(
    "tensor",
    [
        nn.Buffer(torch.zeros(7, 3)),
        *(nn.Parameter(torch.zeros(shape)) for shape in [(), 3, (3, 7)]),
    ],
)
def test_a_layer_with_a_tensor_of_unknown_axes_keeps_its_dead_units(tensor):
    model = bcdl.convert(nn.Sequential(nn.Linear(3, 7), nn.Linear(7, 2)), "sparse_vd")
    model[0].average = tensor
    live = np.arange(7) < 5
    units = {"0": (live, np.ones(3, bool)), "1": (np.ones(2, bool), live)}
    with narrowed(model, torch.optim.SGD(model.parameters()), units):
        assert [layer.weight.shape for layer in model] == [(7, 3), (2, 5)]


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


class Detached(Good):
    def kl(self):
        return super().kl().data


class Transposed(Good):
    def posterior(self):
        return bcdl.Posterior(self.weight, self.bias, score=self.log_var.transpose(0, 1))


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
        (Unused, {"shape": ()}, "no axis"),
        (Detached, {}, "kl has no gradient"),
        (Transposed, {}, "does not broadcast"),
        ("sparse_vd", {}, "a subclass"),
    ],
)
def test_the_check_names_what_is_wrong(kind, options, cause):
    with pytest.raises(bcdl.BcdlError, match=cause):
        bcdl.check_method(kind, **options)

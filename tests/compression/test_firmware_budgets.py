"""max_flash, max_ram and max_macs, on nets of several kinds and by every route to a file."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from command_line import save_data, succeed, tiny
from torch import nn

import bcdl

pytestmark = pytest.mark.filterwarnings(
    "ignore:The file is much worse", "ignore:The .* file is kept", "ignore:Unchecked"
)
TUNE = bcdl.Tuning(epochs=4, batch_size=16, lr=0.2, distill=0.0)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.branch = nn.Conv2d(1, 8, 3), nn.Conv2d(8, 8, 3, padding=1)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.stem(x).relu()
        return self.head(F.max_pool2d((x + self.branch(x)).relu(), 8).flatten(1))


def chain():
    convs = nn.Conv2d(1, 12, 3), nn.ReLU(), nn.Conv2d(12, 8, 3), nn.ReLU(), nn.MaxPool2d(6)
    return nn.Sequential(*convs, nn.Flatten(), nn.Linear(8, 3))


@pytest.fixture(scope="module")
def data():
    """A dot, a row or a column, in noise."""
    x, y = (
        torch.randn(400, 1, 10, 10, generator=torch.Generator().manual_seed(0)),
        torch.arange(400) % 3,
    )
    x[y == 0, 0, 4, 4] += 8
    x[y == 1, 0, 4] += 4
    x[y == 2, 0, :, 4] += 4
    return x / 2, y


@pytest.fixture(scope="module", params=[chain, Residual])
def net(request, data):
    torch.manual_seed(0)
    net = request.param()
    optimiser = torch.optim.Adam(net.parameters(), 0.02)
    for _ in range(25):
        optimiser.zero_grad()
        F.cross_entropy(net(data[0][:100]), data[1][:100]).backward()
        optimiser.step()
    return net


def check(small, x, folder, max_flash=np.inf, max_ram=np.inf, max_macs=np.inf):
    firmware = bcdl.CompressedModel(small.content).to_integer()
    assert small.program.nonzero_macs <= max_macs
    assert firmware.flash <= max_flash
    assert firmware.ram <= max_ram
    if shutil.which("arm-none-eabi-gcc"):
        measure = runpy.run_path(str(Path(__file__).parents[2] / "scripts/firmware.py"))["measure"]
        firmware.write(folder)
        linked = measure(folder, firmware.twin.quantize(x[:2]), 3, "cortex-m0", counts=False)
        assert linked.flash <= max_flash
        assert linked.ram <= max_ram
    return firmware


def test_tuning_meets_all_three_and_the_c_still_answers(net, data, tmp_path):
    x, y = data
    free = bcdl.compress(net, x, bits=8)
    flash, ram = (free := free.to_integer(x)).flash, free.ram
    budgets = {"max_flash": flash - 500, "max_ram": int(0.7 * ram), "max_macs": 4000}
    small = bcdl.compress(net, x, data=data, tune=TUNE, **budgets)
    answers = check(small, x, tmp_path, **budgets).twin.predict(x).argmax(1)
    assert (answers == y.numpy()).mean() > 0.9


@pytest.mark.parametrize("budget", [{"max_flash": 1600}, {"max_ram": 1200}, {"max_macs": 9000}])
def test_calibration_meets_each(net, data, budget, tmp_path):
    check(
        bcdl.compress(net, data[0], calibration=data[0][:128], allow_worse=True, **budget),
        data[0],
        tmp_path,
        **budget,
    )


def test_what_cannot_be_met_is_refused(data):
    x, net = data[0][:40], chain()
    with pytest.raises(bcdl.BcdlError, match=r"max_ram=50\. The nearest was \d+ bytes of RAM"):
        bcdl.compress(net, x, calibration=x, max_ram=50)
    with pytest.raises(bcdl.BcdlError, match="Pass data or calibration"):
        bcdl.compress(net, x, max_flash=2000)
    with pytest.raises(bcdl.BcdlError, match="weights-only"):
        bcdl.compress(net, x, calibration=x, weights_only=True, max_macs=2000)
    with pytest.raises(bcdl.BcdlError, match=r"Softmax .* no integer form"):
        bcdl.compress(nn.Sequential(nn.Softmax(2), net), x, calibration=x, max_flash=2000)


def test_they_are_keys_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    budgets = {"max_flash": 700, "max_ram": 200, "max_macs": 60}
    keys = [f"{key}={value}" for key, value in budgets.items()]
    assert "Its integer C takes at most" in succeed(
        "run", *tiny(save_data("d.npz")), *keys, "out=job"
    )
    check(bcdl.load("job/model.bcdl"), np.zeros((2, 6, 6)), tmp_path, **budgets)
    succeed("export", "file=job/model.bcdl", "format=c", "integer=true", "out=fw")


def test_a_budget_keeps_outputs_of_unlike_sizes():
    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU()), torch.randn(64, 2)
    net[0].weight.data = torch.tensor([[1e4, 0], [0, 1e-2]])
    small = bcdl.compress(net, x, calibration=x, task="regression", max_flash=2000)
    exact = small.predict(x)
    assert (np.abs(small.to_integer().twin.predict(x) - exact) < 0.01 * exact.std(0)).all()


@pytest.mark.parametrize("optimize", ["size", "speed"])
def test_a_better_schedule_comes_before_removing_channels(optimize, tmp_path):
    convs = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3, 2), nn.AdaptiveAvgPool2d(1)
    net, x = nn.Sequential(*convs, nn.Flatten(), nn.Linear(4, 3)), torch.randn(40, 1, 32, 32)
    small = bcdl.compress(net, x, calibration=x, bits=8, max_ram=5000, optimize=optimize)
    assert small.program.layers[0].weights.values.shape[0] == 8  # whose map has 7,200 bytes
    layout = check(small, x.numpy(), tmp_path, max_ram=5000).layout
    assert (layout.is_patched, bool(layout.blocks.rows)) == (True, optimize == "speed")


@pytest.mark.parametrize("keys", [{"max_flash": 100_000}, {"step": 0.001}])
def test_for_speed_weights_fit_a_byte_unless_bits_says_more(keys):
    net, x = nn.Sequential(nn.Linear(24, 16), nn.ReLU(), nn.Linear(16, 3)), torch.randn(80, 24)

    def largest(**options):
        small = bcdl.compress(net, x, calibration=x, optimize="speed", **options)
        return max(np.abs(layer.weights.values).max() for layer in small.program.layers.values())

    assert 100 < largest(**keys) <= 127 < largest(bits=12)


def test_a_file_that_is_close_but_whose_integer_c_misses_it_is_an_error():
    convs = nn.Conv2d(1, 4, 3, bias=False), nn.ReLU(), nn.Flatten()
    net, x = nn.Sequential(*convs, nn.Linear(16, 3, bias=False)), torch.randn(200, 1, 4, 4)
    with torch.no_grad():  # one channel leaves the others less than a step of the map's bytes
        net[0].weight[0] *= 2000
        net[3].weight[:, :4] /= 2000
    options = {"calibration": x, "task": "regression", "bits": 16, "max_ram": 2000}
    with pytest.raises(bcdl.WorseError, match=r"integer C is much worse.*allow_worse") as raised:
        bcdl.compress(net, x, **options)
    assert str(raised.value).count("allow_worse") == 1
    assert raised.value.model.check.verdict == "close"
    with pytest.warns(UserWarning, match="integer C is much worse"):
        assert bcdl.compress(net, x, allow_worse=True, **options).check.verdict == "close"


def test_a_net_with_two_outputs_loses_channels_too():
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.a, self.b = nn.Conv2d(1, 6, 3), nn.Linear(384, 2), nn.Linear(384, 3)

        def forward(self, x):
            x = self.body(x).relu().flatten(1)
            return self.a(x), self.b(x)

    x, options = torch.randn(40, 1, 10, 10), {"bits": 8, "max_ram": 520, "allow_worse": True}
    small = bcdl.compress(TwoHeads(), x, calibration=x, **options)
    assert len(small.program.layers[0].weights.values) < 6
    assert small.to_integer(allow_worse=True).ram <= 520


def test_for_integer_c_max_compute_leaves_any_even_width():
    net, x = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 3)), torch.randn(80, 8)
    options = {"max_compute": 0.66, "bits": 8, "allow_worse": True}
    small = bcdl.compress(net, x, calibration=x, optimize="speed", **options)
    assert len(small.program.layers[0].weights.values) == 42

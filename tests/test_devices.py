"""Every method and stage on a stand-in for a GPU."""

from pathlib import Path

import pytest
import torch
from command_line import read, refuse, save_data, save_tones, succeed, tiny
from stand_in import DEVICE, second_device
from torch import nn

import bcdl
from bcdl.compression import pipeline
from bcdl.compression.data import Data
from bcdl.compression.job import Job
from bcdl.compression.settings import Settings
from bcdl.data.examples import Examples
from bcdl.runs.commands import execute
from bcdl.runs.config.schema import CONF
from bcdl.training.elbo import fit
from bcdl.training.recipe import Recipe

METHODS = sorted({path.stem for path in CONF.glob("model/*.yaml")} - {"custom"})
QUICK = bcdl.Tuning(epochs=1, lr=0.05)

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with second_device() as gpu:
        yield gpu
    assert gpu.steps


def slow_except(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def small_net():
    layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(108, 3)
    return nn.Sequential(*layers).to(DEVICE)


def examples(count):
    return Examples.whole(torch.randn(count, 1, 8, 8), torch.randint(3, (count,))).to(DEVICE)


def test_the_stand_in_refuses_what_a_gpu_refuses(gpu):
    here, there = torch.ones(2), torch.ones(2, device=DEVICE)
    mistakes = (
        lambda: here + there[:],
        lambda: here[there.long()],
        lambda: (2 * there).numpy(),
        there.double,
    )
    for mistake in mistakes:
        with pytest.raises(AssertionError):
            mistake()
    before = gpu.waits
    assert (there.sum().item(), there.cpu().numpy().sum(), gpu.waits - before) == (2, 2, 2)


@pytest.mark.parametrize("method", slow_except(METHODS, "bayes_compression", "dropblock"))
def test_a_method_trains_without_waiting_at_each_step_and_is_compressed(gpu, method):
    def waits(steps):
        data, before = examples(4 * steps), gpu.waits
        list(fit(model, data, data.subset(slice(4)), Recipe(1, batch_size=4)))
        return gpu.waits - before

    model = bcdl.convert(small_net(), method, example_input=examples(2).inputs)
    assert waits(5) == waits(2)
    x, y = examples(10).batch(slice(None))
    small = bcdl.compress(model, x, weights_only=True, data=(x, y), step=0.5, tune=QUICK)
    assert small.load_into(small_net())(x).device == DEVICE


def test_tuning_does_not_wait_at_each_step(gpu):
    def waits(size):
        before, tune = gpu.waits, bcdl.Tuning(1, size, lr=1e-9, rate_weight=1e-9)
        settings = Settings(step=0.01, weights_only=True, tune=tune)
        pipeline.run(Job.of(net, data.inputs, settings, Data(data, data.subset(slice(4)))))
        return gpu.waits - before

    net, data = small_net().eval(), examples(16)
    assert waits(2) == waits(8)


def test_calibration_of_a_graph_and_of_tokens(gpu):
    x, net = (
        torch.randn(32, 1, 3, 3),
        nn.Sequential(nn.Conv2d(1, 2, 2), nn.Flatten(), nn.Linear(8, 2)),
    )
    small = bcdl.compress(net.to(DEVICE), x, calibration=x, bits=8, tune=bcdl.Tuning(1))
    assert small.check.verdict == "close"
    tokens, net = torch.randint(9, (32, 5)), nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    small = bcdl.compress(net.to(DEVICE), tokens, weights_only=True, calibration=tokens)
    assert small.check.verdict == "close"


JOBS = {
    "images": "augment=affine samples=2 max_bytes=500 +model@teacher.model=none tune.distill=0.5",
    "regression": "data=csv data.path=table.csv data.target=y net=mlp net.hidden=[4] optimizer=sgd",
    "sound": "data=audio_folder data.path=tones data.seconds=0.125 net.widths=[4] augment=audio",
    "norms": "tune.normalise=true tune.epochs=2",
}


@pytest.mark.parametrize("job", slow_except(JOBS, "images"))
def test_a_job(gpu, job):
    keys = JOBS[job]
    save_tones(Path("tones"))
    Path("table.csv").write_text("x,y\n" + "".join(f"{n % 7},{n % 7 / 3}\n" for n in range(40)))
    images = [] if "data=" in keys else tiny(save_data("data.npz"))
    quick = "train.epochs=2 tune.epochs=1 threshold=3 step=0.5 out=job"
    succeed("run", *images, *quick.split(), *keys.split(), f"device={DEVICE}")
    assert read(Path("job/compress.json"))["stages"][-1]["name"] == "tuned"


def test_a_gpu_without_kernels_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(execute, "_fault_of", lambda name: "no kernel image" * (name != "cpu"))
    assert execute._device("auto") == "cpu"
    assert "no kernel image" in refuse("train", "device=cuda", f"out={tmp_path}")

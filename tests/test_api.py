"""The Python calls, as someone with their own model and loop makes them."""

import copy
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bcdl
from bcdl.methods.convert import noisy_layers
from bcdl.nets.resnet import ResNet
from bcdl.nets.vgg import vgg

pytestmark = [
    pytest.mark.filterwarnings("ignore:Unchecked"),
    pytest.mark.filterwarnings("ignore:Pruning removed nothing"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]

GUIDE = Path(__file__).parents[1] / "docs" / "own-model.md"
NO_TUNING = bcdl.Tuning(epochs=0)

RELOAD = """
import sys
sys.modules["torch"] = None
import bcdl, numpy
numpy.save("logits.npy", bcdl.load("net.bcdl").predict(numpy.load("x.npy")))
"""

WORKER = """
import sys, pathlib, torch, bcdl
from torch import distributed, nn
rank = int(sys.argv[1])
store = pathlib.Path("store").absolute().as_uri()
distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
torch.manual_seed(rank)
results = {}
for method in sys.argv[2:]:
    net = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Flatten(), nn.Linear(12, 2))
    model = nn.parallel.DistributedDataParallel(bcdl.convert(net, method, total_steps=3))
    before = model.module[0].weight.detach().clone()
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(3):
        optimiser.zero_grad()
        (model(torch.randn(4, 2, 5)).square().mean() + bcdl.kl(model) / 100).backward()
        optimiser.step()
        bcdl.constrain(model)
    assert not torch.equal(before, model.module[0].weight)
    results[method] = model.state_dict()
torch.save(results, f"{rank}.pt")
bcdl.compress(model, torch.zeros(1, 2, 5)).save(f"{rank}.bcdl")
distributed.destroy_process_group()
"""


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))


def labelled(net, count=100):
    x = torch.randn(count, 6)
    return x, net(x).argmax(1)


def take_a_step(model, x, lr=1e-4):
    optimiser = torch.optim.Adam(model.train().parameters(), lr)
    loss = F.cross_entropy(model(x), torch.arange(len(x), device=x.device) % 2)
    (loss + bcdl.kl(model) / 50_000).backward()
    optimiser.step()
    bcdl.constrain(model)
    assert loss.isfinite()
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def assert_near(logits, expected, share):
    expected = expected.detach().cpu().numpy()
    assert np.linalg.norm(logits - expected) <= share * np.linalg.norm(expected)


def test_the_guide_runs_and_does_what_it_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", GUIDE.read_text(encoding="utf-8"), re.DOTALL):
        exec(block, names)
    x, small = names["x"].numpy(), names["small"]
    assert (names["logits"].argmax(1) == names["y"].numpy()).mean() > 0.97
    assert small.nbytes == (tmp_path / "net.bcdl").stat().st_size
    assert small.macs < (20 * 32 + 32 * 2) / 4
    np.testing.assert_allclose(names["module"](names["x"]).detach(), names["logits"], atol=1e-3)
    assert_near(names["regressor"].predict(x), names["targets"], 0.15)
    assert " in module '1' (Softshrink)" in capsys.readouterr().out


def test_geometry_survives_training_and_the_file(device):
    net = nn.Sequential(
        nn.Conv2d(2, 4, (2, 5), stride=(2, 1), padding=(1, 2), bias=False),
        nn.Conv2d(4, 6, (2, 3), padding="same", dilation=(1, 2), groups=2),
        nn.Flatten(2),
        nn.Conv1d(6, 1, 3, stride=3, dilation=2),
    )
    x = torch.randn(4, 2, 7, 6, device=device)
    model = bcdl.convert(nn.Sequential(net, nn.Flatten()).to(device))
    take_a_step(model, x, lr=0.01)
    small = bcdl.compress(model, x, bits=16)
    assert_near(small.predict(x.cpu()), model.eval()(x), 2e-3)
    assert_near(small.predict(x.cpu()), small.to_torch()(x.cpu()), 1e-5)


@pytest.mark.parametrize("name", ["bayes_compression", "bayes_horseshoe", "sparse_vd"])
def test_what_the_posterior_calls_dead_is_removed(name):
    model, x = bcdl.convert(mlp(), name), torch.randn(5, 6)
    with torch.no_grad():
        if name == "bayes_horseshoe":
            model[2].scale_a.mean[:, :5] = -40
        else:
            (model[2].weight if name == "sparse_vd" else model[2].scale)[:, :5] = 0
    small = bcdl.compress(model, x, bits=16)
    assert small.macs == 6 * 3 + 3 * 3
    assert_near(small.predict(x), model.eval()(x), 2e-3)


def test_a_threshold_that_empties_a_layer_names_it():
    model = bcdl.convert(mlp())
    nn.init.constant_(model[2].scale_log_var, 2)
    with pytest.raises(bcdl.BcdlError, match=r"empties layer 2\. Raise the threshold"):
        bcdl.compress(model, torch.zeros(1, 6), threshold=1)


def test_the_classifiers_outputs_are_never_pruned():
    model = bcdl.convert(nn.Sequential(nn.Conv1d(2, 3, 4), nn.Flatten()))
    nn.init.constant_(model[0].scale_log_var[..., :1], 5)
    x = torch.randn(5, 2, 4)
    logits = bcdl.compress(model, x).predict(x)
    assert logits.shape == (5, 3)
    assert logits.std(0).all()


def test_a_run_too_short_to_prune_says_what_to_change():
    with pytest.warns(UserWarning, match=r"Pruning removed nothing.*longer"):
        bcdl.compress(bcdl.convert(mlp()), torch.zeros(1, 6))


def test_compressing_in_mid_training_leaves_the_model_alone(device):
    net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    x, y = (tensor.to(device) for tensor in labelled(net))
    model = bcdl.convert(net.to(device))
    take_a_step(model, x)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    gradients = [parameter.grad.clone() for parameter in model.parameters()]
    bcdl.compress(model, x, data=(x, y), teacher=model, tune=bcdl.Tuning(epochs=1, distill=0.5))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], gradients)
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)


def test_data_in_any_form_gives_the_same_file():
    model = bcdl.convert(mlp()).eval()
    x, y = labelled(model)
    dataset = TensorDataset(x, y)
    forms = [(x, y), (x.double().numpy(), y.int().numpy()), dataset, DataLoader(dataset, 30)]
    assert len({bcdl.compress(model, x, data=d, tune=NO_TUNING).content for d in forms}) == 1


@pytest.mark.parametrize("build", [partial(vgg, widths=[8] * 5), ResNet], ids=["vgg", "resnet"])
def test_deep_nets_stay_finite_on_an_all_zero_batch_under_autocast(build, device):
    model = bcdl.convert(build((3, 32, 32), 10).to(device))
    with torch.autocast(device.type, torch.bfloat16):
        loss = model(torch.zeros(2, 3, 32, 32, device=device)).logsumexp(1).mean()
    (loss + bcdl.kl(model) / 50_000).backward()
    assert loss.isfinite()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_a_torchvision_net_goes_all_the_way_to_a_process_without_torch(tmp_path):
    net = torchvision.models.resnet18(num_classes=10)
    x = torch.randn(16, 3, 32, 32)
    torch.optim.swa_utils.update_bn([x], net)  # with the initial statistics, the signal fades away
    model = bcdl.convert(net.eval())
    x = x[:4]
    with torch.no_grad():
        torch.testing.assert_close(model(x), net(x))
    assert len(noisy_layers(model)) == 21
    take_a_step(model, x, lr=1e-6)

    bcdl.compress(model, x, bits=16).save(tmp_path / "net.bcdl")
    np.save(tmp_path / "x.npy", x)
    subprocess.run([sys.executable, "-c", RELOAD], cwd=tmp_path, check=True)
    assert_near(np.load(tmp_path / "logits.npy"), model.eval()(x), 0.05)


def test_two_distributed_processes_train_one_model(tmp_path):
    configs = (GUIDE.parents[1] / "conf/model").glob("*.yaml")
    methods = sorted({path.stem for path in configs} - {"custom"})
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, rank, *methods], cwd=tmp_path, env=loopback)
        for rank in "01"
    ]
    try:
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    states = [torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in "01"]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert (tmp_path / "0.bcdl").read_bytes() == (tmp_path / "1.bcdl").read_bytes()


def test_single_examples_and_text_labels_get_a_remedy():
    x = torch.zeros(6, 4)
    for data in ([(row, 1) for row in x], (x, np.array([*"ababab"])), (x, [*"ababab"])):
        with pytest.raises(bcdl.BcdlError, match="integers from 0"):
            bcdl.compress(nn.Linear(4, 2), x[:1], data=data)

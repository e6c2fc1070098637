import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bcdl.data.examples import Examples
from bcdl.methods.convert import constrain, convert, kl
from bcdl.training import elbo
from bcdl.training.optimizer import Optimizer
from bcdl.training.recipe import Recipe
from bcdl.training.stepper import Stepper

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
METHODS = ["bayes_compression", "bayes_horseshoe", "sparse_vd"]


def small_net():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3))


def batch(size, device):
    return torch.randn(size, 1, 6, 6, device=device), torch.randint(3, (size,), device=device)


def test_steps_equal_those_of_plain_adamw(device):
    ours = small_net().to(device)
    ours.unused = nn.Parameter(torch.ones(2, device=device))
    plain = copy.deepcopy(ours)

    def groups(net):
        return [
            {"params": [*net[0].parameters(), net.unused], "peak": 0.01, "weight_decay": 0.5},
            {"params": [*net[3].parameters()], "peak": 0.03, "weight_decay": 0.0},
        ]

    step = Stepper(
        lambda x, y: F.cross_entropy(ours(x), y)[None], Optimizer(groups(ours), device), True
    )
    oracle, total = torch.optim.AdamW(groups(plain)), 0
    for rate in (1, 0.9, 0.5, 0.7, 0.2, 0.1):
        x, y = batch(8, device)
        step(rate, x, y)
        for group in oracle.param_groups:
            group["lr"] = rate * group["peak"]
        oracle.zero_grad()
        loss = F.cross_entropy(plain(x), y)
        loss.backward()
        oracle.step()
        total += loss.item()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-4)
    assert (step.totals[0].item(), step.lost.item()) == (pytest.approx(total, rel=1e-4), 0)


@needs_gpu
@pytest.mark.cuda
@pytest.mark.parametrize("method", METHODS)
def test_a_cuda_graph_takes_the_steps_that_eager_mode_takes(method):
    cuda = torch.device("cuda")
    start = convert(small_net(), method).to(cuda).double()
    batches = [batch(size, cuda) for size in (8, 8, 8, 8, 8, 5, 8)]

    def trained(graphs):
        model = copy.deepcopy(start)

        def objective(x, y):
            return (F.cross_entropy(model(x.double()), y) + kl(model) / 100)[None].float()

        step = Stepper(
            objective, Optimizer([{"params": [*model.parameters()], "peak": 0.01}], cuda), graphs
        )
        torch.manual_seed(1)
        for number, (x, y) in enumerate(batches):
            step(1 / (1 + number), x, y)
            constrain(model)
        assert (step.graph is not None) == graphs
        return model.state_dict(), step.totals

    torch.testing.assert_close(trained(True), trained(False), rtol=1e-5, atol=1e-6)


@needs_gpu
@pytest.mark.cuda
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_an_epochs_steps_never_wait_for_the_gpu(method, graphs, monkeypatch):
    data, guarded = Examples.whole(*batch(84, "cuda")), []

    def guard_from_the_capture_to_the_last_step(model):
        constrain(model)
        guarded.append(3 <= len(guarded) + 1 < 11)
        torch.cuda.set_sync_debug_mode("error" if guarded[-1] else "default")

    monkeypatch.setattr(elbo, "constrain", guard_from_the_capture_to_the_last_step)
    model = convert(small_net(), method).cuda()
    try:
        list(elbo.fit(model, data, data, Recipe(1, batch_size=8, cuda_graphs=graphs)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum(guarded) == 8

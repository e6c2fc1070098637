import copy

import pytest
import torch
from torch import nn

from bcdl.data.examples import Examples
from bcdl.methods.convert import convert
from bcdl.tasks.task import Task
from bcdl.training.metrics import evaluate


def test_monte_carlo_averages_probabilities_and_leaves_batchnorm_alone(device):
    net = nn.Sequential(nn.Linear(3, 7), nn.BatchNorm1d(7), nn.ReLU(), nn.Linear(7, 4))
    model = convert(net, "inverted_dropout").to(device)
    x, labels = 3 + torch.randn(50, 3, device=device), torch.randint(4, (50,), device=device)
    data, oracle = Examples.whole(x, labels), copy.deepcopy(model)
    oracle[1].eval()
    torch.manual_seed(1)
    p = torch.stack([oracle(x).softmax(1) for _ in range(6)]).mean(0)
    torch.manual_seed(1)
    scores = evaluate(model, data, Task(), samples=6)
    assert scores.nll == pytest.approx(-p.gather(1, labels[:, None]).log().mean().item(), rel=1e-5)
    assert scores.nll != pytest.approx(evaluate(model, data, Task()).nll, rel=1e-3)
    torch.testing.assert_close(model.state_dict(), oracle.state_dict(), rtol=0, atol=0)
    assert all(module.training for module in model.modules())

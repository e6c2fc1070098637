from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

CONFIGS = sorted(
    path
    for path in (Path(__file__).parents[2] / "conf" / "model").glob("*.yaml")
    if path.stem != "custom"
)

# All sizes differ, so that a swapped axis cannot pass.
LAYERS = {
    "dense": (lambda bias: nn.Linear(3, 7, bias), (3,)),
    "conv1d": (lambda bias: nn.Conv1d(3, 7, 2, stride=2, padding=1, bias=bias), (3, 5)),
    "conv2d": (lambda bias: nn.Conv2d(3, 7, (2, 5), bias=bias), (3, 4, 6)),
    "grouped": (lambda bias: nn.Conv2d(6, 4, (2, 5), groups=2, bias=bias), (6, 3, 7)),
}


@pytest.fixture(params=CONFIGS, ids=lambda path: path.stem)
def config_path(request):
    return request.param


@pytest.fixture
def method(config_path):
    return config_path.stem


@pytest.fixture
def config(config_path):
    return OmegaConf.to_container(OmegaConf.load(config_path))


@pytest.fixture(params=LAYERS)
def make_layer(request, device):
    """Builds a plain layer of each kind, and one example for it."""
    build, shape = LAYERS[request.param]
    return lambda bias=True: (build(bias).to(device), torch.randn(1, *shape, device=device))


@pytest.fixture
def assert_moments():
    """Checks a layer's samples for one example, to within five standard errors."""

    @torch.no_grad()
    def check(layer, x, mean, variance=None, count=8000):
        y = layer.train()(x.expand(count, *x.shape[1:]).contiguous()).double()
        assert y.shape[1:] == mean.shape[1:]
        assert ((y.mean(0) - mean).abs() <= 5 * y.std(0) / count**0.5 + 1e-5).all()
        if variance is not None:
            squares = (y - mean).square()
            assert (
                (squares.mean(0) - variance).abs() <= 5 * squares.std(0) / count**0.5 + 1e-9
            ).all()

    return check


@pytest.fixture
def scatter():
    """Moves a layer's variances and scales to where they all differ, and none is negligible."""

    @torch.no_grad()
    def move(model):
        for name, parameter in model.named_parameters():
            if "log_var" in name or "log_alpha" in name:
                parameter.uniform_(-3, -1)
            elif "scale" in name:
                parameter.add_(torch.empty_like(parameter).uniform_(-0.5, 0.5))
        return model

    return move

"""The hand-written gradients of fine-tuning, against autograd on the plain formula."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bcdl.capture.lower import lower
from bcdl.compression.finetune import integers as soft
from bcdl.compression.finetune.tiles import tiled
from bcdl.compression.network.graph import GraphNetwork
from bcdl.graph.limits import MAX_MAGNITUDE
from bcdl.graph.weights import Weights

STEP, PRICE, CPU = 0.25, 0.1, torch.device("cpu")


@pytest.fixture(scope="module")
def network():
    graph = GraphNetwork(
        lower(nn.Sequential(nn.Flatten(), nn.Linear(64, 5)), torch.zeros(1, 1, 8, 8))
    )
    values, bias = np.split(np.random.default_rng(0).normal(0, 2, (5, 65)), [64], 1)
    weights = Weights(np.float32(values), np.float32([STEP]), np.float32(bias[:, 0]), STEP)
    return graph.with_weights(dict.fromkeys(graph.weights, weights))


def only(layers):
    (layer,) = layers.values()
    return layer


@pytest.mark.parametrize("limit", [MAX_MAGNITUDE, 2])
def test_soft_gradients(network, limit, monkeypatch):
    layers = soft.TrainableIntegers(network, soft.Rules(False, PRICE, limit=limit), CPU)
    noise, x = torch.rand(325) - 0.5, torch.randn(3, 64)
    monkeypatch.setattr(soft, "_uniform_like", lambda q: noise)
    F.linear(x, *only(layers())).square().sum().backward()

    both, log_width = (
        layers.q.detach().clone().requires_grad_(),
        torch.zeros((), requires_grad=True),
    )
    q, bias, width = both[:320], both[320:], log_width.exp()
    blurred = q + (q.abs() > 1 / 4) * noise[:320] * width
    clipped = blurred.abs() > limit
    seen = torch.where(clipped, blurred.sign() * limit * width + (q - q.detach()), blurred)
    loss = (STEP * (x @ seen.view(5, 64).T + bias)).square().sum()
    nonzero = q.detach()[q.abs() > 0.5]
    slab = torch.distributions.Normal(0, torch.cat([nonzero, torch.ones(1)]).square().mean().sqrt())
    rate = layers.price[:320] @ (1 + q.abs() / 0.3).log() - PRICE / 2 * slab.log_prob(q).sum()
    to_q, to_width = torch.autograd.grad(loss + rate, (both, log_width))
    torch.testing.assert_close(layers.q.grad, to_q)
    torch.testing.assert_close(layers.harm.sum(), to_width, rtol=1e-4, atol=1e-3)


def test_a_hard_layer_computes_with_the_integers_that_are_stored(network):
    weight, bias = only(soft.TrainableIntegers(network, soft.Rules(True, PRICE, limit=2), CPU)())
    old = only(network.weights)
    np.testing.assert_array_equal(weight.detach(), STEP * old.values.round().clip(-2, 2))
    np.testing.assert_array_equal(bias.detach(), STEP * (old.bias / STEP).round())


@pytest.mark.parametrize("curvature", [1, 100])
def test_the_step_settles_where_its_harm_meets_its_saving(network, curvature):
    """Uniform noise of width w costs a quadratic loss h w² / 24 for each weight."""
    torch.manual_seed(0)
    best = torch.tensor(only(network.weights).real)
    for _ in range(12):
        layers = soft.TrainableIntegers(network, soft.Rules(False, PRICE, pace=1), CPU)
        for _ in range(20):
            (curvature / 2 * (only(layers())[0] - best).square().sum()).backward()
        network = network.with_weights(layers.weights())
    weights = only(network.weights)
    np.testing.assert_allclose(weights.real, best, rtol=1e-5)
    size = np.abs(weights.values)
    harm = curvature * weights.step[0] ** 2 / 12 * (size > 0.25).sum()
    assert harm == pytest.approx(0.3 * PRICE * (size / (size + 0.3)).sum(), rel=0.15)


def test_a_tile_is_one_parameter_with_the_gradient_of_all_its_pixels(network):
    layers = soft.TrainableIntegers(tiled(network, 2), soft.Rules(True, 0), CPU)
    slope = torch.randn(5, 64)
    (only(layers())[0] * slope).sum().backward()
    summed = F.avg_pool2d(slope.view(5, 8, 8), 2, divisor_override=1)
    torch.testing.assert_close(layers.q.grad[:-5], STEP * summed.flatten())


def test_the_noise_is_uniform_and_new_within_a_window():
    noise = soft._uniform_like(torch.empty(25_000))
    assert noise.abs().max() <= 0.5
    assert noise.var().item() == pytest.approx(1 / 12, rel=0.1)
    assert len(noise[:500].unique()) > 495

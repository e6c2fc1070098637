"""The hand-written gradients of fine-tuning, against autograd on the plain formula."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from bcdl.compression import soft
from bcdl.graph.limits import MAX_MAGNITUDE
from bcdl.graph.weights import FloatWeights

STEP = 0.25


def soft_layer(hard, limit):
    values = np.random.default_rng(0).normal(0, 2, (5, 7)).astype(np.float32)
    weights = FloatWeights(values, np.float32([STEP]), np.zeros(5, np.float32), STEP)
    return soft.SoftWeights(weights, hard, price=0.1, limit=limit)


@pytest.mark.parametrize("limit", [MAX_MAGNITUDE, 2])
def test_soft_gradients(limit, monkeypatch):
    layer, noise, x = soft_layer(False, limit), torch.rand(5, 7) - 0.5, torch.randn(3, 7)
    monkeypatch.setattr(soft, "_uniform_like", lambda q, width: noise * width)
    layer.log_width.data.fill_(0.2)
    F.linear(x, *layer()).square().sum().backward()

    q, log_width = (p.detach().clone().requires_grad_() for p in (layer.q, layer.log_width))
    width = log_width.exp()
    blurred = q + (q.abs() > width / 4) * noise * width
    clipped = blurred.abs() > limit * width
    seen = torch.where(clipped, blurred.sign() * limit * width + (q - q.detach()), blurred)
    loss = (x @ (STEP * seen).T).square().sum()
    rate = (layer.price * (1 + q.abs() / (0.3 * width)).log()).sum()
    of_loss, of_rate = (
        torch.autograd.grad(f, (q, log_width), retain_graph=True) for f in (loss, rate)
    )
    torch.testing.assert_close(layer.q.grad, of_loss[0] + of_rate[0])
    torch.testing.assert_close(layer.log_width.grad, of_loss[1] + layer.width_price * of_rate[1])


def test_a_hard_layer_computes_with_the_integers_that_are_stored():
    layer, x = soft_layer(True, 2), torch.randn(3, 7)
    torch.testing.assert_close(F.linear(x, *layer()), x @ (STEP * layer.q.round().clamp(-2, 2)).T)


def test_a_new_width_changes_the_step_and_not_the_weights():
    layer = soft_layer(False, MAX_MAGNITUDE)
    before = layer.weights().real
    layer.log_width.data.fill_(np.log(2))
    assert layer.weights().step == pytest.approx(2 * STEP)
    np.testing.assert_allclose(layer.weights().real, before, rtol=1e-6)


def test_the_noise_is_uniform_and_new_for_each_weight_of_a_row():
    noise = soft._uniform_like(torch.empty(50, 20, 5, 5), torch.tensor(2.0))
    assert noise.abs().max() <= 1
    assert noise.var().item() == pytest.approx(4 / 12, rel=0.1)
    assert len(noise[0].unique()) > 495

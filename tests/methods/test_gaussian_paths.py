"""The fast sampling paths against the formulas, written plainly."""

import copy
from math import log

import pytest
import torch
from scipy import stats
from torch import nn

from bcdl.methods import gaussian, scale_mixture
from bcdl.methods.convert import constrain, convert
from bcdl.methods.gaussian import gaussian_product, noise_like
from bcdl.methods.products import Product

MIXTURES = ["bayes_compression", "bayes_horseshoe"]


@pytest.fixture
def drawn(monkeypatch):
    """The noise that the fast paths draw, by shape, for the formulas to reuse."""
    noise = {}

    def record(x):
        return noise.setdefault(x.shape, noise_like(x))

    monkeypatch.setattr(gaussian, "noise_like", record)
    monkeypatch.setattr(scale_mixture, "noise_like", record)
    return noise


def apply(plain, x, weight, bias):
    return torch.func.functional_call(plain, {"weight": weight, "bias": bias}, (x,))


def plain_sample(plain, x, drawn, mean, variance, bias, bias_variance):
    centre = apply(plain, x, mean, bias)
    return centre + apply(plain, x**2, variance, bias_variance).sqrt() * drawn[centre.shape]


def assert_same_with_gradients(fast, expected, inputs):
    torch.testing.assert_close(fast, expected)
    upstream = torch.randn_like(fast)
    gradients = [torch.autograd.grad(y, inputs, upstream) for y in (fast, expected)]
    torch.testing.assert_close(*gradients)


def scale_distribution(layer):
    if not hasattr(layer, "scale_a"):
        return torch.distributions.Normal(layer.scale, (layer.scale_log_var / 2).exp())
    factors = (layer.shared_scale_a, layer.shared_scale_b, layer.scale_a, layer.scale_b)
    mean = log(1e-5) + sum(factor.mean for factor in factors) / 2
    variance = sum(factor.log_var.exp() for factor in factors) / 4
    return torch.distributions.LogNormal(mean, variance.sqrt())


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_noise_is_normal_within_an_example_and_across_the_batch(memory_format, device):
    x = torch.empty(2000, 5, 20, 21, device=device, memory_format=memory_format)
    noise = noise_like(x)
    assert noise.shape == x.shape
    for values in (noise[0], noise[-1], noise[:, 0, 0, 0], noise[:, -1, -1, -1]):
        values = values.flatten().cpu()
        assert stats.kstest(values, "norm").pvalue > 1e-4
        assert len(values.unique()) > 0.99 * len(values)
        assert (values[1:] * values[:-1]).mean().abs() < 0.1
    assert not torch.equal(noise, noise_like(x))


@pytest.mark.parametrize("logs", [False, True])
def test_the_gaussian_product_gives_the_plain_values_and_gradients(logs, make_layer, drawn):
    plain, x = make_layer()
    plain, x = plain.double(), torch.randn(5, *x.shape[1:], device=x.device).double()
    moments = [plain.weight, torch.rand_like(plain.weight), plain.bias, torch.rand_like(plain.bias)]
    inputs = [tensor.requires_grad_() for tensor in (x, *moments)]
    fast = gaussian_product(Product.of(plain), *inputs, logs=logs)
    if logs:
        moments[1::2] = [log_var.exp() for log_var in moments[1::2]]
    assert_same_with_gradients(fast, plain_sample(plain, x, drawn, *moments), inputs)


def test_the_quick_exponential_is_close_for_any_log_variance():
    log_var = torch.linspace(-80, 10, 1001)
    expected = log_var.double().exp().float()
    torch.testing.assert_close(gaussian.quick_exp(log_var), expected, rtol=1e-5, atol=0)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("stride", [1, 2])
def test_onednn_products_give_the_plain_values_and_gradients(stride, drawn, monkeypatch):
    monkeypatch.setattr("bcdl.methods.products._ONEDNN", True)
    monkeypatch.setattr("bcdl.methods.products._ONEDNN_MULTIPLY_ADDS", 1)
    monkeypatch.setattr("bcdl.methods.products.F", None)  # no product may take the default path
    plain, x = nn.Linear(19, 7), torch.randn(5, 19 * stride)[:, ::stride]
    moments = (plain.weight, torch.rand_like(plain.weight), plain.bias, torch.rand_like(plain.bias))
    inputs = [tensor.requires_grad_() for tensor in (x, *moments)]
    fast = gaussian_product(Product.of(plain), *inputs)
    assert_same_with_gradients(fast, plain_sample(plain, x, drawn, *moments), inputs)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("strides", [(0, 1), (1, 0), (1, 1), (2, 1)])
def test_overlapping_inputs_and_gradients_never_reach_onednn(strides, drawn, monkeypatch):
    onednn, seen = torch.ops.mkldnn._linear_pointwise, []

    def record(x, weight, *rest):
        seen.extend((x, weight))
        return onednn(x, weight, *rest)

    monkeypatch.setattr("bcdl.methods.products._ONEDNN", True)
    monkeypatch.setattr("bcdl.methods.products._ONEDNN_MULTIPLY_ADDS", 1)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", record)
    plain, x = nn.Linear(19, 7), torch.randn(40).as_strided((5, 19), strides).requires_grad_()
    moments = (plain.weight, torch.rand_like(plain.weight), plain.bias, torch.rand_like(plain.bias))
    y = gaussian_product(Product.of(plain), x, *moments)
    y.sum().backward()
    torch.testing.assert_close(y, plain_sample(plain, x, drawn, *moments))
    assert seen
    assert all(matrix.is_contiguous() or matrix.T.is_contiguous() for matrix in seen)


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.parametrize("group", ["inputs", "outputs"])
def test_a_scale_mixture_gives_the_plain_values_and_gradients(
    name, group, make_layer, scatter, monkeypatch, drawn
):
    plain, x = make_layer()
    plain, x = plain.double(), torch.randn(5, *x.shape[1:], device=x.device).double()
    layer = scatter(convert(plain, name, group=group))
    channels = x.shape[1] if group == "inputs" else len(plain.weight)
    eps = torch.randn(5, channels, device=x.device).double()
    monkeypatch.setattr(scale_mixture, "noise_like", lambda _: eps)
    fast = layer(x.requires_grad_())

    z = scale_distribution(layer).icdf(torch.special.ndtr(eps))
    z = z.view(5, channels, *[1] * (x.dim() - 2))
    moments = (layer.weight, layer.log_var.exp(), layer.bias, layer.bias_log_var.exp())
    if group == "inputs":
        expected = plain_sample(plain, x * z, drawn, *moments)
    else:
        expected = z * plain_sample(plain, x, drawn, *moments)
    assert_same_with_gradients(fast, expected, [x, *layer.parameters()])


@pytest.mark.parametrize("name", MIXTURES)
def test_a_filters_scale_multiplies_its_bias_too(name, scatter, assert_moments):
    plain, x = nn.Conv2d(3, 7, (2, 5)), torch.randn(1, 3, 4, 6)
    layer = scatter(convert(plain, name, group="outputs"))
    z = scale_distribution(layer)
    z_mean, z_variance = z.mean.view(7, 1, 1), z.variance.view(7, 1, 1)
    inner = apply(plain, x**2, layer.log_var.exp(), layer.bias_log_var.exp())
    variance = (z_mean**2 + z_variance) * inner + z_variance * plain(x) ** 2
    assert_moments(layer, x, z_mean * plain(x), variance)
    torch.testing.assert_close(layer.eval()(x), z_mean * plain(x))


@pytest.mark.parametrize("name", MIXTURES)
def test_the_score_is_log_alpha_or_minus_the_log_mode(name, scatter):
    layer = scatter(convert(nn.Linear(3, 7), name))
    z = scale_distribution(layer)
    expected = (z.variance / z.mean**2).log() if name == "bayes_compression" else -z.mode.log()
    torch.testing.assert_close(layer.posterior().score, expected)


@pytest.mark.parametrize("name", MIXTURES)
def test_only_variances_above_the_cap_change(name):
    net = nn.Sequential(nn.Linear(3, 7), nn.Linear(7, 2))
    model = convert(net, name, first_layer={"max_variance": 0.04})
    for layer in model:
        nn.init.normal_(layer.log_var, -1, 3)
        nn.init.normal_(layer.bias_log_var, 1, 3)
    before = copy.deepcopy(model)
    constrain(model)
    for layer, old, cap in zip(model, before, (0.04, 1), strict=True):
        torch.testing.assert_close(layer.log_var.exp(), old.log_var.exp().clamp(max=cap))
        torch.testing.assert_close(layer.bias_log_var.exp(), old.bias_log_var.exp().clamp(max=cap))

import copy
from math import log

import pytest
import torch
from torch import nn

from bcdl.errors import BcdlError
from bcdl.methods.convert import constrain, convert, method_named
from bcdl.methods.dropout import keep_mask

FIXED_RATE = ["standard_dropout", "inverted_dropout", "gaussian_dropout", "fast_dropout"]


def with_weight(plain, weight, x):
    """The layer's own product, without its bias."""
    layer = copy.deepcopy(plain)
    layer.weight, layer.bias = nn.Parameter(weight), None
    return layer(x)


@pytest.mark.parametrize("name", FIXED_RATE)
def test_fixed_rates_share_the_first_two_moments_of_bernoulli(name, make_layer, assert_moments):
    plain, x = make_layer()
    variance = 0.3 / 0.7 * with_weight(plain, plain.weight**2, x**2)
    assert_moments(convert(plain, name, first_layer={"p": 0.3}), x, plain(x), variance)


@pytest.mark.parametrize(("name", "kept"), [("standard_dropout", 1), ("inverted_dropout", 4)])
def test_the_gradient_takes_the_mask_and_its_factor(name, kept, device):
    layer = convert(nn.Linear(50, 50, bias=False).to(device), name, first_layer={"p": 0.75})
    nn.init.eye_(layer.weight)
    x = torch.ones(4, 50, device=device, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert y.unique().tolist() == [0, kept]
    assert torch.equal(x.grad, y)


@pytest.mark.parametrize("p", [0, 0.01, 0.2, 0.5, 0.99])
def test_the_cheap_mask_is_bernoulli(p, device):
    mask = keep_mask(torch.empty(50_001, 5, device=device), p)
    assert abs(mask.mean() - (1 - p)) <= 5 * (p * (1 - p) / mask.numel()) ** 0.5
    # Neighbours come out of one random word.
    both = (mask[:, 1:] * mask[:, :-1]).mean()
    assert both.item() == pytest.approx((1 - p) ** 2, abs=0.005)


@pytest.mark.parametrize("name", [*FIXED_RATE, "dropblock"])
@pytest.mark.parametrize("p", [1, -0.1, 50, float("nan")])
def test_a_rate_that_is_no_probability_below_1_is_refused(name, p):
    with pytest.raises(BcdlError, match="below 1"):
        method_named(name)(nn.Conv1d(2, 3, 1), p=p)


def test_the_pixels_have_their_own_rate():
    model = convert(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), "inverted_dropout")
    assert [layer.p for layer in model] == [0.2, 0.5]


def test_standard_dropout_does_not_scale_a_shared_weight_twice():
    net, x = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3))).eval(), torch.randn(2, 3)
    net[1].weight = net[0].weight
    torch.testing.assert_close(convert(net, "standard_dropout")(x), net(x))


@pytest.mark.parametrize(
    ("kind", "per"), [("A", "layer"), ("A", "unit"), ("B", "layer"), ("B", "unit"), ("B", "weight")]
)
def test_variational_dropout_moments(kind, per, make_layer, scatter, assert_moments):
    plain, x = make_layer()
    layer = scatter(convert(plain, "variational_dropout", type=kind, alpha_per=per))
    alpha = layer.log_alpha.exp()
    assert alpha.numel() == {"layer": 1, "unit": x.shape[1], "weight": plain.weight.numel()}[per]
    if per == "weight":
        variance = with_weight(plain, alpha * plain.weight**2, x**2)
    else:
        variance = with_weight(plain, plain.weight**2, alpha * x**2)
    assert_moments(layer, x, plain(x), variance)


@pytest.mark.parametrize(("kind", "correlation"), [("A", 1), ("B", 0)])
def test_only_type_a_moves_the_weights_of_one_input_together(kind, correlation):
    layer = convert(nn.Linear(1, 2), "variational_dropout", type=kind, initial_alpha=0.5)
    measured = torch.corrcoef(layer(torch.ones(5000, 1)).T)[0, 1].abs()
    assert measured.item() == pytest.approx(correlation, abs=0.06)


def test_alpha_is_capped_and_can_leave_the_cap():
    layer = convert(nn.Linear(3, 7), "variational_dropout", max_alpha=0.5)
    nn.init.constant_(layer.log_alpha, 2)
    constrain(layer)
    assert layer.log_alpha.flatten().tolist() == pytest.approx([log(0.5)] * 3)
    layer(torch.randn(4, 3)).square().sum().backward()
    assert layer.log_alpha.grad.all()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("variational_dropout", {"type": "C"}, "A or B"),
        ("variational_dropout", {"alpha_per": "filter"}, "layer, unit or weight"),
        ("variational_dropout", {"type": "A", "alpha_per": "weight"}, "alpha_per=unit"),
        ("variational_dropout", {"max_alpha": 2}, "max_alpha <= 1"),
        ("variational_dropout", {"initial_alpha": 0}, "0 < initial_alpha"),
        ("dropblock", {"block_size_abs": 0}, "whole number"),
        ("dropblock", {"block_size_abs": 0.3}, "whole number"),
        ("dropblock", {"block_size_rel": 7}, "share of the map"),
        ("dropblock", {"ramp": 100}, "share of the run"),
        ("magnitude_pruning", {"sparsity": 90}, "below 1"),
        ("magnitude_pruning", {"start": 0.7}, "start < end"),
        ("magnitude_pruning", {"every": 0}, "every must"),
    ],
)
def test_a_bad_option_is_named_with_its_layer(name, options, message):
    with pytest.raises(BcdlError, match=f"Layer 0: .*{message}"):
        convert(nn.Sequential(nn.Conv1d(2, 3, 1)), name, **options)

"""`freeze` gives the user's own net back."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import bcdl


def net():
    return nn.Sequential(nn.Conv2d(1, 3, 3), nn.Flatten(), nn.Linear(12, 4), nn.Linear(4, 2))


def test_dead_groups_are_zero_and_the_rest_are_the_posterior_means():
    model, x = bcdl.convert(net()).eval(), torch.randn(5, 1, 4, 4)
    with torch.no_grad():
        model[0].scale.copy_(torch.tensor([0.5, 0.1, 2.0]))
        model[0].scale_log_var[1] = model[2].scale_log_var[0, 0] = 4
    own = net()
    own.load_state_dict(bcdl.freeze(model).state_dict())
    scales = torch.tensor([0.5, 0.0, 2.0])
    assert torch.equal(own[0].weight, model[0].weight * scales.view(3, 1, 1, 1))
    assert torch.equal(own[0].bias, model[0].bias * scales)
    assert own[2].weight.any(0).tolist() == [False] + [True] * 11
    assert torch.equal(own[2].bias, model[2].bias)
    assert torch.equal(bcdl.freeze(model, prune=False)(x), model(x))


def test_types_and_frozen_parameters_are_kept_and_nothing_is_shared():
    own = net().double()
    own[0].bias.requires_grad_(False)
    own[2].requires_grad_(False)
    model = bcdl.convert(own)
    plain = bcdl.freeze(model)
    assert [type(module) for module in plain] == [type(module) for module in own]
    for new, old in zip(plain.parameters(), own.parameters(), strict=True):
        assert (new.dtype, new.requires_grad) == (old.dtype, old.requires_grad)
    places = [{p.data_ptr() for p in each.parameters()} for each in (plain, model)]
    assert places[0].isdisjoint(places[1])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "attach",
    [
        lambda layer: layer,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
    ],
)
def test_a_net_that_was_never_converted_is_copied_with_its_hooks(attach):
    own, x = net(), torch.randn(5, 1, 4, 4)
    attach(own[2])
    own(x)
    expected = own.eval()(x)
    plain = bcdl.freeze(own)
    assert list(plain.state_dict()) == list(own.state_dict())
    assert torch.equal(plain(x), expected)
    if parametrize.is_parametrized(plain[2]):
        parametrize.remove_parametrizations(plain[2], "weight")
    for parameter in plain.parameters():
        nn.init.ones_(parameter)
    assert torch.equal(own(x), expected)


def test_a_tensor_attached_to_a_layer_comes_back():
    own = net()
    own[2].register_buffer("note", torch.ones(2))
    torch.testing.assert_close(bcdl.freeze(bcdl.convert(own)).state_dict(), own.state_dict())

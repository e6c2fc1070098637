"""What holds for every method in conf/model."""

import copy
import inspect
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from bcdl.methods.convert import constrain, convert, freeze, kl, method_named, noisy_layers


def small_net(bias=True):
    return nn.Sequential(
        nn.Conv2d(2, 6, (2, 3), padding=1, bias=bias),
        nn.ReLU(),
        nn.Conv2d(6, 4, 3, groups=2, bias=bias),
        nn.Flatten(2),
        nn.Conv1d(4, 5, 3, stride=2, bias=bias),
        nn.Flatten(),
        nn.Linear(135, 8, bias),
        nn.ReLU(),
        nn.Linear(8, 3, bias),
    )


def batch(device="cpu"):
    return torch.randn(5, 2, 8, 10, device=device)


def loss_of(model, x):
    labels = torch.arange(len(x), device=x.device) % 3
    return F.cross_entropy(model(x), labels) + kl(model) / 1000


def train(model, optimiser, steps, device="cpu"):
    for step in steps:
        torch.manual_seed(step)
        optimiser.zero_grad()
        loss_of(model, batch(device)).backward()
        optimiser.step()
        constrain(model)


def assert_finite(model, loss):
    loss.backward()
    assert loss.isfinite()
    for name, parameter in model.named_parameters():
        assert parameter.grad.isfinite().all(), name


def test_the_yaml_gives_the_python_defaults(method, config):
    kind = method_named(method)
    assert config.pop("_target_") == f"{kind.__module__}.{kind.__name__}"
    assert config.pop("first_layer", {}) == kind.first_layer
    assert config.pop("per_layer", None) is None
    assert config.pop("layers") is None
    options = list(inspect.signature(kind).parameters.values())[1:]
    assert config == {option.name: option.default for option in options}


def test_converting_keeps_the_logits_and_the_net(method, device):
    net, x = small_net().to(device).eval(), batch(device)
    with torch.no_grad():
        net[0].weight[0] = net[6].weight[:, ::2] = 0
    expected = net(x)
    model = convert(net, method)
    torch.testing.assert_close(model(x), expected)
    assert torch.equal(net(x), expected)
    assert_finite(model, loss_of(model.train(), x))


@pytest.mark.parametrize("bias", [True, False])
def test_the_frozen_layer_gives_what_evaluation_gives(method, make_layer, scatter, bias):
    plain, x = make_layer(bias)
    layer = scatter(method_named(method)(plain)).eval()
    assert type(layer.frozen()) is type(plain)
    assert torch.equal(layer.frozen()(x), layer(x))


def test_samples_average_to_what_evaluation_gives(method, make_layer, scatter, assert_moments):
    plain, x = make_layer()
    layer = scatter(method_named(method)(plain))
    assert_moments(layer, x, layer.eval()(x))


def test_a_posterior_variance_is_that_of_the_sampled_weight(
    method, make_layer, scatter, assert_moments
):
    plain, x = make_layer(bias=False)
    layer = scatter(method_named(method)(plain))
    posterior = layer.posterior()
    if posterior.variance is None:
        assert layer.kl() == 0
        return
    # With one input at 1 and the rest at 0, each output is a single weight.
    x = torch.zeros_like(x)
    x[(0, -1, *[side // 2 for side in x.shape[2:]])] = 1
    assert_moments(layer, x, layer.product(x, posterior.mean), layer.product(x, posterior.variance))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("log_var", [None, -30, 30])
@pytest.mark.parametrize("autocast", [False, True])
def test_loss_and_gradients_stay_finite(method, device, bias, log_var, autocast):
    model = convert(small_net(bias).to(device), method, total_steps=1)
    for name, parameter in model.named_parameters():
        # A log-normal scale with a log-variance of 30 has a mean that no float can hold.
        log_normal = name.endswith(("_a.log_var", "_b.log_var"))
        if (
            log_var
            and ("log_var" in name or "log_alpha" in name)
            and not (log_normal and log_var > 0)
        ):
            nn.init.constant_(parameter, log_var)
    if log_var != -30:
        constrain(model)
    for x in (batch(device), torch.zeros_like(batch(device))):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            loss = loss_of(model, x)
        assert_finite(model, loss)


def test_one_layer_stays_finite_at_a_log_variance_of_30_with_no_cap(method, make_layer):
    plain, x = make_layer()
    layer = method_named(method)(plain)
    for name, parameter in layer.named_parameters(recurse=False):
        if "log_var" in name or "log_alpha" in name:
            nn.init.constant_(parameter, 30)
    assert_finite(layer, layer(x).mean() + layer.kl())


def test_a_layer_takes_any_batch_and_map(method):
    kind = method_named(method)
    for plain, shapes in (
        (nn.Linear(3, 7), [(3,), (1, 3), (0, 3), (2, 5, 3)]),
        (nn.Conv2d(3, 7, 1), [(3, 4, 5), (1, 3, 1, 1), (2, 3, 9, 2)]),
    ):
        layer = kind(plain)
        for shape in shapes:
            assert layer(torch.randn(shape)).shape == plain(torch.randn(shape)).shape


def test_resuming_from_the_state_dict_is_bit_exact(method):
    def start():
        model = convert(small_net(), method, total_steps=8)
        return model, torch.optim.Adam(model.parameters(), 0.01)

    model, optimiser = start()
    train(model, optimiser, range(6))
    stored = io.BytesIO()
    torch.save([model.state_dict(), optimiser.state_dict()], stored)
    stored.seek(0)
    resumed = start()
    for part, state in zip(resumed, torch.load(stored, weights_only=True), strict=True):
        part.load_state_dict(state)
    train(model, optimiser, range(6, 9))
    train(*resumed, range(6, 9))
    torch.testing.assert_close(resumed[0].state_dict(), model.state_dict(), rtol=0, atol=0)


def test_freezing_and_copying_leave_a_live_model_alone(method):
    model = convert(small_net(), method, total_steps=2)
    train(model, torch.optim.Adam(model.parameters()), range(2))
    before = copy.deepcopy(model)
    frozen, x = freeze(model, prune=False), batch()
    assert model.training
    assert not noisy_layers(frozen)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert torch.equal(frozen(x), model.eval()(x))


class Recording(TorchDispatchMode):
    """Notes each op with its Python arguments, which is what a CUDA graph fixes at capture."""

    def __enter__(self):
        self.calls = []
        return super().__enter__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((str(op), [arg for arg in args if isinstance(arg, int | float)]))
        return op(*args, **kwargs or {})


def test_a_step_can_be_captured_once_and_replayed(method):
    model, x = convert(small_net(), method, total_steps=4), batch()
    addresses = [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())]
    with Recording() as first:
        model(x).sum() + kl(model)
    with Recording() as between:
        for _ in range(4):
            constrain(model)
    with Recording() as last:
        model(x).sum() + kl(model)
    assert first.calls == last.calls
    assert addresses == [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())]
    waiting = ("aten._local_scalar_dense", "aten.nonzero", "aten.masked_select", "aten.equal")
    assert not [op for op, _ in first.calls + between.calls if op.startswith(waiting)]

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


@pytest.mark.parametrize(("bias", "log_var"), [(True, None), (False, -30), (True, -30), (True, 30)])
@pytest.mark.parametrize("autocast", [False, True])
def test_loss_and_gradients_stay_finite(method, device, bias, log_var, autocast):
    model = convert(small_net(bias).to(device), method, total_steps=1)
    for name, parameter in model.named_parameters():
        if log_var and ("log_var" in name or "log_alpha" in name):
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
    model, x = convert(small_net(), method, total_steps=4, example_input=batch()), batch()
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


@pytest.mark.slow
def test_a_training_step_compiles_as_one_graph(method):
    assert_compiles(method)


def test_so_does_that_of_the_default_method():
    assert_compiles("bayes_compression")


def assert_compiles(method):
    torch.compiler.reset()
    net = nn.Sequential(nn.Conv2d(2, 3, 8), nn.Flatten(), nn.Linear(9, 3))
    model, x = convert(net, method), batch()
    step = torch.compile(lambda: (model(x), kl(model)), fullgraph=True, backend="eager")
    y, divergence = step()
    torch.testing.assert_close(divergence, kl(model))
    assert_finite(model, y.square().mean() + divergence)


def test_second_derivatives_match_finite_differences(method, scatter):
    net = nn.Sequential(nn.Conv1d(2, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(4, 2), nn.Tanh())
    model, x = scatter(convert(net.double(), method)), torch.randn(3, 2, 3).double()
    parameters = list(model.parameters())
    direction = [torch.randn_like(parameter) for parameter in parameters]

    def gradient(shift=0.0, **options):
        torch.manual_seed(1)
        for parameter, step in zip(parameters, direction, strict=True):
            parameter.data += shift * step
        loss = model(x).square().sum() + (kl(model) / 100).square()
        return torch.autograd.grad(loss, parameters, **options)

    product = torch.autograd.grad(gradient(create_graph=True), parameters, direction)
    for exact, ahead, behind in zip(product, gradient(1e-6), gradient(-2e-6), strict=True):
        torch.testing.assert_close(exact, (ahead - behind) / 2e-6, rtol=1e-5, atol=1e-6)


def test_a_frozen_layer_is_left_as_it_is(method):
    net, x = small_net(), batch()
    net[0].weight.data[0, 0] = 1e-6  # which sparse_vd scores as dead
    keys = list(convert(net, method).state_dict())
    net[0].requires_grad_(False)
    options = {"min_weights": 1} if method == "magnitude_pruning" else {}
    model = convert(net, method, total_steps=3, **options)
    assert list(model.state_dict()) == keys
    train(model, torch.optim.Adam(model.parameters(), 0.1), range(3))
    torch.testing.assert_close(model[0](x), net[0](x))
    torch.testing.assert_close(freeze(model)[0].weight, net[0].weight, rtol=1e-5, atol=0)
    torch.testing.assert_close(kl(model), kl(model[1:]))
    assert kl(model[0]) == 0
    assert model[0].posterior().score is None


def test_only_a_layer_that_was_converted_frozen_loses_its_noise_and_only_while_frozen():
    x = torch.randn(5, 3)
    thawed = convert(nn.Linear(3, 2).requires_grad_(False)).requires_grad_(True)
    for layer in (thawed, convert(nn.Linear(3, 2)).requires_grad_(False)):
        assert not torch.equal(layer(x), layer(x))
        assert kl(layer) > 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_net_stays_finite(method, dtype):
    net = small_net().to(dtype)
    net[0].weight.data[0] = 0
    model, x = convert(net, method), batch().to(dtype)
    assert model(x).dtype == freeze(model)(x).dtype == dtype
    assert_finite(model, loss_of(model, x))


def test_large_inputs_survive_float16_autocast(method, make_layer):
    plain, x = make_layer()
    with torch.autocast(x.device.type, torch.float16):
        assert method_named(method)(plain)(300 * x).isfinite().all()


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", [(1, 2), "same", "valid"])
def test_every_kind_of_padding_is_kept(mode, padding, scatter, assert_moments):
    plain = nn.Conv2d(2, 3, (2, 3), padding=padding, dilation=(1, 2), padding_mode=mode)
    layer, x = scatter(convert(plain, "sparse_vd")), torch.randn(1, 2, 4, 6)
    moments = {"weight": layer.log_var.exp(), "bias": torch.zeros(3)}
    variance = torch.func.functional_call(plain, moments, x**2)
    assert_moments(layer, x, plain(x), variance, count=2000)

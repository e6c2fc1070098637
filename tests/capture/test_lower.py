"""A lowered program computes what torch computes, and what cannot be lowered is named."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bcdl.capture.lower import lower
from bcdl.errors import BcdlError
from bcdl.graph import interpreter, ops
from bcdl.graph.program import Signature
from bcdl.methods.convert import convert, noisy_layers

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class SideBySide(nn.Module):
    """Many cases in one export, which is what takes the time."""

    def __init__(self, stem, cases):
        super().__init__()
        self.stem = stem
        self.cases = nn.ModuleList(c if isinstance(c, nn.Module) else Apply(c) for c in cases)

    def forward(self, x):
        x = self.stem(x)
        return torch.cat([case(x.clone()).flatten(1) for case in self.cases], 1)


def norm(kind, channels, **options):
    layer = kind(channels, **options)
    for tensor in (*layer.parameters(), layer.running_mean):
        nn.init.normal_(tensor)
    layer.running_var.uniform_(0.5, 2)
    return layer


def prelu(channels):
    layer = nn.PReLU(channels)
    nn.init.normal_(layer.weight)
    return layer


def assert_lowers(net, *shape):
    net, x = net.double().eval(), 4 * torch.randn(2, *shape, dtype=torch.float64)
    program = lower(net, x)
    actual = interpreter.predict(program, x.numpy())
    np.testing.assert_allclose(actual, net(x.clone()).detach(), rtol=1e-7, atol=1e-8)
    return program


def kinds(program):
    return [type(op) for op, _ in program.nodes]


def test_2d_layers_and_pools():
    cases = [
        nn.Conv2d(4, 5, (2, 5), stride=(2, 3), padding=(1, 2), dilation=(3, 1), bias=False),
        nn.Conv2d(4, 5, (2, 4), padding="same", dilation=(3, 1)),
        nn.Conv2d(4, 1, 3, padding="valid"),
        nn.Conv2d(4, 6, 3, groups=2),
        nn.Conv2d(4, 8, 3, groups=4, padding=1),
        norm(nn.BatchNorm2d, 4),
        norm(nn.BatchNorm2d, 4, affine=False, eps=0.1),
        prelu(4),
        nn.MaxPool2d(2),
        nn.MaxPool2d((3, 2), (2, 3), (1, 0), ceil_mode=True),
        nn.AvgPool2d(3, 2, 1),
        nn.AvgPool2d((2, 3), 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveAvgPool2d((4, None)),
        nn.AdaptiveMaxPool2d((2, 3)),
        lambda x: F.max_pool2d(x, [3]),
        lambda x: F.avg_pool2d(x, x.shape[2:]),
        lambda x: x.mean((2, 3)),
        lambda x: x.mean(3).mean(2),
        lambda x: x.mean(2, keepdim=True),
        lambda x: x.amax((-1, -2), keepdim=True),
    ]
    assert_lowers(SideBySide(nn.Conv2d(3, 4, 1), cases), 3, 11, 9)


def test_1d_layers_and_pools():
    cases = [
        nn.Conv1d(4, 5, 3, stride=2, padding=2, dilation=3, bias=False),
        nn.Conv1d(4, 6, 4, padding="same", groups=2),
        norm(nn.BatchNorm1d, 4),
        nn.MaxPool1d(3, 2, 1),
        nn.AvgPool1d(4, 3, 2, ceil_mode=True),
        nn.AdaptiveAvgPool1d(5),
        nn.AdaptiveMaxPool1d(1),
        lambda x: x.mean(-1),
        lambda x: x.max(2).values,
        lambda x: F.max_pool2d(x.unsqueeze(3), (2, 1)).squeeze(3),
    ]
    assert_lowers(SideBySide(nn.Conv1d(3, 4, 1), cases), 3, 13)


def test_activations():
    cases = [
        *(nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.3), nn.PReLU(), prelu(12), nn.ELU(0.7), nn.SELU()),
        *(nn.Sigmoid(), nn.Tanh(), nn.SiLU(), nn.GELU(), nn.GELU("tanh"), nn.Mish()),
        *(nn.Hardsigmoid(), nn.Hardswish(), nn.Hardtanh(-2, 0.5), nn.Softplus()),
        *(nn.ReLU(True), nn.ReLU6(True), nn.SiLU(True), nn.Hardswish(True), nn.SELU(True)),
        *(nn.Softmax(1), nn.LogSoftmax(-1), nn.Identity(), nn.Dropout(), nn.AlphaDropout()),
        lambda x: x.clamp(min=0.5),
        lambda x: x.clamp(-1, 2),
    ]
    assert_lowers(SideBySide(nn.Linear(5, 12), cases), 5)


def test_reshapes_and_arithmetic():
    mean = torch.randn(4, 1, 1, dtype=torch.float64)

    def in_place(x):
        y = x.tanh()
        y += x
        y.relu_()
        return y

    cases = [
        in_place,
        nn.Dropout2d(),
        lambda x: x.view(x.size(0), -1).relu(),
        lambda x: F.max_pool2d(x.reshape(-1, 2, 10, 6), 2),
        lambda x: x.flatten(2).unflatten(2, (6, 5)).contiguous().mean((2, 3)),
        lambda x: x.mean((2, 3), keepdim=True).squeeze(),
        lambda x: x[:, None] if x.dim() == 4 else x,
        lambda x: (x - mean) / mean.exp(),
        lambda x: 0.1 * x / 255 + 2,
        lambda x: 1 - x,
        lambda x: -x,
        lambda x: mean - x,
        lambda x: sum([x, x.relu(), x]),
        lambda x: torch.cat([x, x.relu(), x], -3),
        lambda x: torch.concat([x], 1),
    ]
    assert_lowers(SideBySide(nn.Conv2d(3, 4, 1), cases), 3, 5, 6)


def test_batch_norm_folds_into_the_layer_before_it():
    net = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, bias=False), norm(nn.BatchNorm2d, 4), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(16, 5), norm(nn.BatchNorm1d, 5)),
    )
    net[1].weight.data[0] = 0
    assert ops.Affine not in kinds(assert_lowers(net, 2, 4, 4))


def test_batch_norm_does_not_fold_into_a_layer_that_another_branch_reads():
    assert_lowers(SideBySide(nn.Linear(3, 4), [norm(nn.BatchNorm1d, 4), nn.ReLU()]), 3)


@pytest.mark.parametrize("padding", [0, 1])
def test_pixel_scaling_is_part_of_the_program(padding):
    net = nn.Conv2d(3, 4, 3, padding=padding)
    images = torch.randint(256, (2, 5, 6, 3)).float()
    x = images.movedim(-1, 1) / 127.5 - 1
    program = lower(net, x, Signature((5, 6, 3), "channels_last", pixels=True))
    actual = interpreter.predict(program, images.numpy())
    np.testing.assert_allclose(actual, net(x).detach(), atol=1e-5)


def test_a_shared_layer_keeps_the_name_that_its_posterior_has():
    shared = nn.Linear(3, 3)
    net = nn.Sequential(nn.Sequential(shared, nn.Tanh()), shared, nn.Linear(3, 2))
    model = convert(net.double(), "bayes_compression")
    names = [layer.origin.name for layer in assert_lowers(model, 3).layers.values()]
    assert names == ["0.0", "0.0", "2"]
    assert list(noisy_layers(model)) == ["0.0", "2"]


@pytest.mark.parametrize(
    ("culprit", "message"),
    [
        (nn.GroupNorm(2, 4), r"group_norm in module '1\.0' \(GroupNorm\)"),
        (nn.Upsample(scale_factor=2), r"upsample.* in module '1\.0' \(Upsample\)"),
        (nn.ConvTranspose2d(4, 4, 2), r"conv.* in module '1\.0' \(ConvTranspose2d\)"),
        (nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), r"pad.* in module '1\.0'"),
        (nn.BatchNorm2d(4, track_running_stats=False), "running statistics"),
        (nn.MaxPool2d(2, dilation=2), "dilated"),
        (nn.Linear(5, 2), r"linear in module '1\.0'.*extra"),
        (nn.Softplus(threshold=1), "softplus"),
        (nn.Softmax(-1), "over the channels"),
        (Apply(lambda x: x * x.sigmoid()), r"mul in module '1\.0' \(Apply\)"),
        (Apply(lambda x: x + x.mean((2, 3), keepdim=True)), "equal shapes"),
        (Apply(lambda x: x + torch.arange(5.0)), "between channels"),
        (Apply(lambda x: x.clamp(min=torch.arange(5.0))), "clamp"),
        (Apply(lambda x: x.transpose(2, 3)), "transpose"),
        (Apply(lambda x: torch.cat([x, x], 2)), "only channels"),
        (Apply(lambda x: x.view(-1, 25)), "between examples"),
        (Apply(lambda x: x.mean()), "mean"),
        (Apply(lambda x: x.max(1).indices), "max"),
        (Apply(lambda x: F.dropout(x)), "training=self.training"),
        (Apply(lambda x: x if x.sum() > 0 else -x), "branches on its data"),
        (Apply(lambda x: (x, x.relu())), "one tensor"),
        (nn.Conv2d(9, 2, 1), r"cannot run on examples of shape \(3, 5, 5\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_supported_is_named(culprit, message):
    net = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Sequential(culprit))
    with pytest.raises(BcdlError, match=message):
        lower(net, torch.randn(1, 3, 5, 5))

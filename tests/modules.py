"""Torch modules for the tests of capture."""

import numpy as np
import torch
from torch import nn

from bcdl.capture.lower import lower
from bcdl.graph import interpreter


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
    for tensor in layer.parameters():
        nn.init.normal_(tensor)
    if getattr(layer, "running_mean", None) is not None:
        layer.running_mean.normal_()
        layer.running_var.uniform_(0.5, 2)
    return layer


def prelu(channels):
    layer = nn.PReLU(channels)
    nn.init.normal_(layer.weight)
    return layer


def assert_lowers(net, *shape, atol=1e-8):
    net, x = net.double().eval(), 4 * torch.randn(2, *shape, dtype=torch.float64)
    program = lower(net, x)
    actual = interpreter.predict(program, x.numpy())
    np.testing.assert_allclose(actual, net(x.clone()).detach(), rtol=1e-7, atol=atol)
    return program


def kinds(program):
    return [type(op) for op, _ in program.nodes]

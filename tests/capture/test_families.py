"""One tiny net of each kind goes to a file, and loses its dead units on the way."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from modules import assert_lowers, kinds, norm
from torch import nn
from torchvision import models
from torchvision.models.convnext import CNBlock
from torchvision.models.inception import InceptionC
from torchvision.models.shufflenetv2 import InvertedResidual
from torchvision.ops import SqueezeExcitation

from bcdl.graph import interpreter, ops
from bcdl.graph.shrink import shrink, unused_inputs

ZOO = str(Path(__file__).parents[2] / "scripts/zoo.py")


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(4, 6, 3, 2, 1, padding_mode="reflect")
        self.norm, self.up = norm(nn.InstanceNorm2d, 6, affine=True), nn.Conv2d(10, 2, 1)

    def forward(self, x):
        y = F.interpolate(self.norm(self.down(x)).relu(), x.shape[2:], mode="bilinear")
        return self.up(torch.cat([x, y], 1))


def shrunk(*modules):
    """The program, and its layers' shapes by name, once its outputs are known to be torch's."""
    net, x = nn.Sequential(*modules), torch.randn(3, 4, 6, 6, dtype=torch.float64)
    small = shrink(assert_lowers(net, 4, 6, 6))
    np.testing.assert_allclose(interpreter.predict(small, x.numpy()), net(x), atol=1e-9)
    return small, {op.origin.name: op.weights.values.shape[:2] for op in small.layers.values()}


@torch.no_grad()
def test_a_dead_filter_takes_its_gate_with_it():
    conv = nn.Conv2d(4, 5, 1)
    conv.weight[2], conv.bias[2] = 0, -1
    _, shapes = shrunk(conv, nn.ReLU(), SqueezeExcitation(5, 3), nn.Conv2d(5, 2, 3))
    assert shapes == {"0": (4, 4), "2.fc1": (3, 4), "2.fc2": (4, 3), "3": (2, 4)}


@torch.no_grad()
def test_a_convnext_block_needs_no_permute_and_loses_hidden_units():
    block = CNBlock(4, layer_scale=0.5, stochastic_depth_prob=0.1)
    block.block[3].weight[:5] = block.block[5].weight[:, 9] = 0
    small, shapes = shrunk(block)
    assert kinds(small) == [
        ops.Conv,
        ops.LayerNorm,
        ops.Affine,
        ops.Conv,
        ops.Activation,
        ops.Conv,
        ops.Add,
    ]
    assert shapes == {"0.block.0": (4, 1), "0.block.3": (10, 4), "0.block.5": (4, 10)}


@torch.no_grad()
def test_unread_channels_go_through_a_shuffle():
    head = nn.Conv2d(8, 2, 1)
    head.weight[:, [0, 3]] = 0  # the first channel that skips, and the branch's second
    _, shapes = shrunk(nn.Conv2d(4, 8, 1), InvertedResidual(8, 8, 1), head)
    assert (shapes["0"], shapes["1.branch2.5"], shapes["2"]) == ((7, 4), (3, 4), (2, 6))


@torch.no_grad()
def test_a_u_net_loses_a_filter_through_its_norm_and_upsampling():
    net = UNet()
    net.down.weight[1] = net.down.weight[:, 3] = net.up.weight[:, [3, 9]] = 0
    small, shapes = shrunk(net)
    assert shapes == {"0.down": (4, 3), "0.up": (2, 7)}
    assert unused_inputs(small)[0].all((1, 2)).tolist() == [False, False, False, True]


@torch.no_grad()
def test_dead_filters_still_count_in_their_group():
    conv, head = nn.Conv2d(4, 6, 3), nn.Conv2d(6, 2, 1)
    conv.weight[:2] = conv.bias[0] = head.weight[:, 2:] = 0
    assert shrunk(conv, norm(nn.GroupNorm, 2, num_channels=6), head)[1] == {
        "0": (2, 4),
        "2": (2, 2),
    }


@torch.no_grad()
def test_single_pixels_are_reported_as_unused():
    dense = nn.Linear(144, 2)
    dense.weight[:, [0, 7, 143]] = 0
    (unused,) = unused_inputs(shrunk(nn.Tanh(), nn.Flatten(), dense)[0])
    assert np.flatnonzero(unused).tolist() == [0, 7, 143]


def tiny_inception():
    pooled = nn.AdaptiveAvgPool2d(3)
    return nn.Sequential(nn.Conv2d(3, 4, 4, 16), pooled, InceptionC(4, 2, _narrow), nn.Flatten())


def _narrow(inputs, outputs, **options):
    return models.inception.BasicConv2d(inputs, min(outputs, 4), **options)


def tiny_vit():
    return models.VisionTransformer(224, 56, 1, 2, hidden_dim=8, mlp_dim=8, num_classes=3)


@pytest.mark.slow
def test_the_zoo_script(monkeypatch, capsys):
    nets = {"inception": tiny_inception, "vit": tiny_vit}
    monkeypatch.setattr(models, "get_model", lambda name: nets[name]())
    monkeypatch.setattr(sys, "argv", [ZOO, *nets])
    runpy.run_path(ZOO, run_name="__main__")
    rows = [row.split(" | ") for row in capsys.readouterr().out.splitlines() if "`" in row]
    assert [row[1] for row in rows] == ["graph", "weights"]
    nets["inception"] = lambda: nn.Sequential(nn.Conv2d(3, 2, 9, 9), nn.Softshrink())
    with pytest.raises(SystemExit, match=r"Refused.*: inception$"):
        runpy.run_path(ZOO, run_name="__main__")

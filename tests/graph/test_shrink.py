"""Shrinking keeps every output, whichever weights are zero, and leaves nothing dead behind."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import (
    batches_for,
    every_op,
    listed,
    random_program,
    residual,
    several_ports,
    small_lenet,
)
from torch import nn

from bcdl.capture.lower import lower
from bcdl.capture.module import ProgramModule
from bcdl.graph import interpreter, limits
from bcdl.graph.shrink import is_constant, shrink, unused_inputs
from bcdl.graph.weights import Weights
from bcdl.methods.convert import convert, freeze, noisy_layers
from bcdl.training.narrow import live_units


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(2, 6, 3, padding=1)
        self.left = nn.Sequential(nn.Conv2d(6, 5, 1), nn.ReLU(), nn.Conv2d(5, 6, 3, padding=1))
        self.right = nn.Conv2d(6, 4, 1)
        self.head = nn.Linear(10, 3)

    def forward(self, x):
        x = self.stem(x).relu()
        x = torch.cat([(x + self.left(x)).relu(), self.right(x)], 1)
        return self.head(x.mean((2, 3)))


def with_zeros(program, seed, share):
    """The program in float64, less a random share of its rows, columns, weights and biases."""
    rng, weights = np.random.default_rng(seed), {}
    for index, layer in program.layers.items():
        old = layer.weights
        rows, columns, *kernel = old.values.shape
        values = old.values.astype(float)
        for shape in ((rows, 1), (1, columns), (rows, columns)):
            values *= rng.random((*shape, *[1] * len(kernel))) >= share
        bias = old.bias * (rng.random(rows) < 0.5)
        weights[index] = Weights(values, old.step.astype(float), bias.astype(float))
    return program.with_weights(weights)


def assert_shrinks(program):
    xs = [x.astype(float) for x in batches_for(program, 3)]
    small = shrink(program)
    limits.check(small)
    outputs = (
        interpreter.predict(small, *xs),
        ProgramModule(program).double()(*map(torch.tensor, xs)),
    )
    for actual, expected in zip(*map(listed, outputs), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), rtol=1e-9, atol=1e-9)
    noise = [np.where(mask, 7.0, x) for mask, x in zip(unused_inputs(program), xs, strict=True)]
    for moved, still in zip(
        listed(interpreter.predict(small, *noise)), listed(outputs[0]), strict=True
    ):
        np.testing.assert_allclose(moved, still, rtol=1e-9, atol=1e-9)
    assert small.macs <= program.macs


def shrunk_shapes(net, *shape):
    """The weight shapes after shrinking, once the outputs are known to be torch's."""
    net, x = net.double().eval(), torch.randn(4, *shape, dtype=torch.float64)
    small = shrink(lower(net, x))
    np.testing.assert_allclose(interpreter.predict(small, x.numpy()), net(x).detach(), atol=1e-10)
    return [layer.weights.values.shape[:2] for layer in small.layers.values()]


seeds, shares = st.integers(0, 2**32), st.sampled_from([0, 0.1, 0.3, 0.5, 0.8, 1])


@settings(max_examples=100)
@given(seeds, shares)
def test_any_graph_keeps_its_outputs_under_random_zeros(seed, share):
    assert_shrinks(with_zeros(random_program(seed), seed, share))


@pytest.mark.parametrize("build", [every_op, residual, small_lenet, several_ports])
@settings(max_examples=10)
@given(seeds, shares)
def test_nets_keep_their_outputs_when_pruned_and_shrunk_twice(build, seed, share):
    program = with_zeros(build(), seed, share)
    assert_shrinks(program)
    assert_shrinks(with_zeros(shrink(program), seed + 1, 0.2))


@torch.no_grad()
def test_a_filter_and_single_positions_go_across_a_flatten():
    net = nn.Sequential(nn.Conv2d(1, 3, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 2))
    net[0].weight[1] = 0
    net[3].weight[:, [0, 9, 11]] = 0
    assert shrunk_shapes(net, 1, 6, 6) == [(2, 1), (2, 5)]


@torch.no_grad()
def test_pixels_and_a_unit_with_a_large_bias_go():
    net = nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 2))
    net[0].weight[:, :2] = net[0].weight[3] = net[2].weight[:, 0] = 0
    net[0].bias[3] = 1000
    assert shrunk_shapes(net, 6) == [(3, 4), (2, 3)]


@pytest.mark.parametrize(("padding", "shift", "kept"), [(0, 5, 3), (1, 5, 4), (1, -5, 3)])
@torch.no_grad()
def test_a_norms_shift_stays_only_where_padding_would_show_it(padding, shift, kept):
    net = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 3, 3, padding=padding)
    )
    net[0].weight[2], net[1].bias[2] = 0, shift
    assert shrunk_shapes(net, 2, 7, 6) == [(kept, 2), (3, kept)]


@torch.no_grad()
def test_branches_keep_different_channels():
    net = Branches()
    net.left[0].weight[:, 0] = net.right.weight[:, :2] = net.head.weight[:, [0, 7]] = 0
    net.left[2].weight[[3, 4]] = net.left[2].bias[[3, 4]] = 0
    assert shrunk_shapes(net, 2, 5, 4) == [(5, 2), (5, 5), (3, 5), (3, 4), (3, 8)]


@torch.no_grad()
def test_depthwise_grouped_and_single_channel_convolutions():
    net = nn.Sequential(
        *(nn.Conv2d(2, 6, 1), nn.Conv2d(6, 6, 3, padding=1, groups=6), nn.ReLU6()),
        *(nn.Conv2d(6, 9, 1, groups=3), nn.Conv2d(9, 1, (1, 2))),
    )
    net[4].weight[:, [0, 1, 2, 3, 6]] = 0  # the first group, and one filter of each other
    assert shrunk_shapes(net, 2, 4, 5) == [(4, 2), (4, 1), (4, 2), (1, 4)]


@torch.no_grad()
def test_the_outputs_stay_and_an_emptied_net_is_noticed():
    net = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3))
    net[2].weight[1] = net[2].bias[1] = 0
    assert shrunk_shapes(net, 4) == [(5, 4), (3, 5)]
    program = lower(net, torch.zeros(1, 4, dtype=torch.float64))
    old = program.layers[0].weights
    assert not is_constant(program)
    assert is_constant(program.with_weights({0: replace(old, values=0 * old.values)}))


@pytest.mark.parametrize("group", ["auto", "inputs"])
@torch.no_grad()
def test_units_that_are_not_live_change_no_output(group):
    model = convert(Branches().double(), "bayes_compression", group=group)
    x = torch.randn(4, 2, 5, 4, dtype=torch.float64)
    program, set_aside = lower(model, x), 0
    for _ in range(20):
        for layer in noisy_layers(model).values():
            layer.scale.bernoulli_(0.7)
        plain = freeze(model, prune=False)
        expected = plain(x)
        for name, (rows, columns) in live_units(program, model).items():
            layer = plain.get_submodule(name)
            layer.weight[~rows] = layer.weight[:, ~columns] = layer.bias[~rows] = 0
            set_aside += (~rows).sum() + (~columns).sum()
        torch.testing.assert_close(plain(x), expected)
    assert set_aside > 200

"""Rounding to llama.cpp's blocks with error feedback."""

from dataclasses import replace

import pytest
import torch

from bcdl.compression.quantize.blocks import EIGHT_BITS, FOUR_BITS
from bcdl.compression.quantize.curvature import Curvature
from bcdl.compression.quantize.feedback import round_blocks
from bcdl.compression.quantize.laplace import rounded
from bcdl.compression.quantize.layer import Layer


@pytest.mark.parametrize("grid", [FOUR_BITS, EIGHT_BITS])
def test_each_weight_takes_the_level_nearest_to_its_optimum_given_those_before(grid):
    x, target = torch.randn(400, 160).cumsum(1).double(), torch.randn(5, 160).double()
    steps = grid.steps(target.float(), torch.zeros(5), torch.ones(160)).repeat_interleave(32, 1)
    curvature, levels = x.T @ x, torch.tensor(grid.levels or range(-127, 128))
    expected = torch.zeros_like(target)
    for j in reversed(range(160)):
        pull = curvature[: j + 1, j + 1 :] @ (target - expected * steps)[:, j + 1 :].T
        best = target[:, j] + torch.linalg.solve(curvature[: j + 1, : j + 1], pull)[j]
        expected[:, j] = levels[((best / steps[:, j])[:, None] - levels).abs().argmin(1)]
    lower = torch.linalg.cholesky(curvature)
    assert torch.equal(round_blocks(target[None], lower[None], steps[None], grid)[0], expected)


@pytest.mark.parametrize("grid", [FOUR_BITS, EIGHT_BITS])
def test_a_layer_too_wide_for_its_whole_curvature_gets_error_feedback(grid):
    wide = Curvature(torch.full((64,), 0.01), torch.randn(64, 4))
    layer = Layer(torch.randn(8, 64), torch.zeros(0), Curvature.of_diagonal(torch.ones(8)), 0)

    def cost(**known):
        values, steps, *_ = rounded(replace(layer, blocks=grid, **known), 0, 127, 1)
        assert torch.equal(grid.nearest(values), values)
        error = values * steps.repeat_interleave(32, 1) - layer.weight
        return (error @ wide.dense() @ error.T).trace()

    assert cost(wide=wide) < cost() / 3

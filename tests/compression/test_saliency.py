"""The scores of groups against least squares, and their allocation against every choice."""

from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

from bcdl.compression.prune.allocation import Work, allocate, cuts
from bcdl.compression.prune.saliency import Surgeon, ranked
from bcdl.compression.quantize.curvature import Curvature
from bcdl.groups.families import structure_of


def test_each_loss_is_that_of_the_best_refit_and_each_choice_the_best_next():
    torch.manual_seed(0)
    x, weight = torch.randn(200, 12).double() @ torch.randn(12, 12).double(), torch.randn(5, 12)
    rows, places = Curvature(torch.rand(5), torch.randn(5, 2)), torch.randperm(12).view(6, 2)

    def loss(gone):
        kept = x[:, places[[g for g in range(6) if g not in gone]].flatten()]
        wanted = x @ weight.double().T
        miss = wanted - kept @ torch.linalg.lstsq(kept, wanted).solution
        return float((miss @ rows.dense().double() * miss).sum()) / 2 / len(x)

    order, losses = ranked(6, [Surgeon(weight, rows, x.T @ x / len(x), places)])
    for count in range(1, 6):
        assert losses[count] == pytest.approx(loss(order[:count]), rel=1e-4)
        others = set(range(6)) - set(order[: count - 1])
        assert order[count - 1] == min(others, key=lambda g: loss([*order[: count - 1], g]))


def work_of(*widths):
    net = nn.Sequential(*map(nn.Linear, widths, widths[1:]))
    families, macs, _ = structure_of(net, lambda: net(torch.zeros(1, widths[0])))
    return Work(macs, {name: p.shape for name, p in net.named_parameters()}, families)


@pytest.mark.parametrize(
    ("width", "kept"), [(3, [1, 2]), (12, [4, 8]), (16, [8]), (50, [16, 32, 48])]
)
def test_widths_that_stay_are_multiples(width, kept):
    (family,) = work_of(2, width, 2).families
    assert sorted(width - cuts(family)) == [*kept, width]


@pytest.mark.parametrize("share", [0.3, 0.5, 0.8])
def test_the_allocation_fits_and_is_near_the_best(share):
    work, random = work_of(50, 64, 40, 24, 3), np.random.default_rng(0)
    losses = {f: np.cumsum([0, *np.sort(random.random(len(f) - 1))]) for f in work.families}

    def macs(gone):
        a, b, c = 64 - gone[0], 40 - gone[1], 24 - gone[2]
        return 50 * a + a * b + b * c + 3 * c

    def loss(gone):
        return sum(each[count] for each, count in zip(losses.values(), gone, strict=True))

    most = share * macs([0, 0, 0])
    best = min(loss(gone) for gone in product(*map(cuts, losses)) if macs(gone) <= most)
    chosen = list(allocate(work, losses, most).values())
    assert macs(chosen) <= most
    assert loss(chosen) <= 1.25 * best


def test_a_large_last_cut_undoes_the_small_ones_that_it_made_needless():
    work = work_of(1000, 32, 2, 32, 50)  # the first family's first cut saves nearly half
    first, _, last = work.families
    losses = {first: np.arange(32.0), last: np.arange(32) / 1000}
    assert allocate(work, losses, 0.6 * work.left({})) == {first: 16, last: 0}

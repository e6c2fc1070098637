"""Calibration from end to end, judged by decoded files on inputs that it never saw."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from piped import criterion_of
from torch import nn

import bcdl
from bcdl.capture.calls import map_tensors
from bcdl.capture.lower import lower
from bcdl.codec import file
from bcdl.compression.calibrate.calibration import Calibration
from bcdl.compression.calibrate.probes import Probes
from bcdl.compression.network.graph import GraphNetwork
from bcdl.compression.network.module import ModuleNetwork
from bcdl.compression.search import search
from bcdl.errors import BcdlError
from bcdl.tasks.task import Task

CPU, USUAL = torch.device("cpu"), 0.002


def mlp(inputs=24, outputs=5):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))


def smooth(*shape):
    """Inputs whose features are correlated, as real ones are."""
    return torch.randn(shape).cumsum(-1)


def convolutions():
    return nn.Sequential(
        *(nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
        *(nn.Conv2d(8, 8, 3, groups=8), nn.ReLU(), nn.Conv2d(8, 12, 1, groups=2, bias=False)),
        *(nn.Flatten(), nn.Linear(12 * 16, 4)),
    ).eval()


class Language(nn.Module):
    """A table tied to the head, attention and an LSTM, whose inputs cannot be seen."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(60, 8), nn.Linear(8, 60, bias=False)
        self.head.weight = self.table.weight
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.recurrent = nn.LSTM(8, 8, batch_first=True)

    def forward(self, input_ids, attention_mask):
        x = self.block(self.table(input_ids), src_key_padding_mask=attention_mask == 0)
        return {"logits": self.head(self.recurrent(x)[0])}


def texts(count):
    for length in torch.randint(4, 9, (count,)).tolist():
        mask = torch.arange(length) < torch.randint(2, length + 1, (16, 1))
        yield {"input_ids": torch.randint(60, (16, length)), "attention_mask": mask.long()}


class Odd(nn.Module):
    """One layer is called twice, one never, one for some batches, and one for a second output."""

    def __init__(self):
        super().__init__()
        self.twice, self.never, self.sometimes, self.aside = (nn.Linear(12, 12) for _ in range(4))

    def forward(self, x):
        y = self.twice(self.twice(x).tanh())
        return self.sometimes(y) if x[0, 0] > 0 else y, 1e-3 * self.aside(x)


def decoded(network):
    return network.with_stored(file.decode(network.encode().content).model)


def calibration_of(network, batches, task=None, device=CPU, **options):
    batches = [map_tensors(lambda x: x.to(device), batch) for batch in batches]
    criterion = criterion_of(network.runner(device), batches, task)
    return Calibration(network.with_task(task), network, batches, criterion, **options)


def divergence(calibration, found, batches):
    exact, runner, total = calibration.network.runner(CPU), found.runner(CPU), 0
    criterion = criterion_of(exact, batches, calibration.network.task)
    probes = Probes(exact, batches, criterion)
    for x in batches:
        rows = (probes.rows(each(x), x) for each in (runner, exact))
        total += sum(
            losses.imitation(*pair) for losses, *pair in zip(criterion.losses, *rows, strict=True)
        )
    return float(total) / len(batches)


def usual(model, batches, task=None, device=CPU):
    """The calibration, and what it foresees to have the usual divergence."""
    calibration = calibration_of(ModuleNetwork.of(model), batches, task, device)
    return calibration, decoded(calibration.at(USUAL))


def size(network):
    return len(network.encode().content)


CASES = {
    "forty examples": lambda: (mlp(), [smooth(40, 24)], [smooth(200, 24)], Task()),
    "fewer rows than inputs": lambda: (mlp(150), [smooth(30, 150)], [smooth(200, 150)], None),
    "binary": lambda: (mlp(24, 1), [smooth(200, 24)], [smooth(200, 24)], Task("binary")),
    "convolutions": lambda: (convolutions(), smooth(4, 30, 2, 6, 6), [smooth(99, 2, 6, 6)], Task()),
    "language": lambda: (Language(), texts(6), list(texts(6)), Task(last_axis=True)),
    "odd": lambda: (Odd(), smooth(12, 16, 12), list(smooth(8, 16, 12)), Task("regression")),
}


@pytest.mark.parametrize("case", CASES)
def test_the_divergence_on_new_inputs_is_at_most_about_as_foreseen(case, device):
    model, batches, unseen, task = CASES[case]()
    before = copy.deepcopy(model.state_dict())
    calibration, found = usual(model, batches, task, device)
    assert 0.01 < divergence(calibration, found, unseen) / USUAL < 2.5
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.fixture(scope="module")
def graph():
    torch.manual_seed(0)
    x = smooth(256, 2, 6, 6)
    network = GraphNetwork(lower(convolutions(), x))
    return calibration_of(network, x.split(64)), [smooth(256, 2, 6, 6)]


@pytest.mark.parametrize("budget", [600, 1000])
def test_a_file_fills_its_budget(graph, budget):
    assert 0.95 * budget <= size(graph[0].within_bytes(budget)) <= budget


def test_budgets_out_of_reach_give_the_nearest_file(graph):
    calibration, unseen = graph
    assert 10 < size(calibration.within_bytes(10)) < 200
    assert divergence(calibration, calibration.within_bytes(10**6), unseen) < 1e-6


def test_an_error_budget_is_kept_and_mostly_used(graph):
    calibration, unseen = graph

    def loss(network):
        return 100 * divergence(calibration, network, unseen)

    divergences = np.geomspace(1e-4, 1, 80).tolist()
    _, found = search(divergences, calibration.at, lambda x: loss(x) / 5, start=0.005, near=0.8)
    assert 3 < loss(found) <= 5


def test_it_beats_rounding_to_the_nearest_and_repeats(graph):
    calibration, unseen = graph
    found = calibration.at(0.02)
    assert found.encode().content == calibration.at(0.02).encode().content
    nearest = {}
    for key, weights in calibration.network.weights.items():
        steps = found.weights[key].step
        values = np.rint(weights.real / steps.reshape(-1, *[1] * (weights.values.ndim - 1)))
        nearest[key] = replace(weights, values=values, step=steps)
    plain = divergence(calibration, calibration.network.with_weights(nearest), unseen)
    assert divergence(calibration, found, unseen) < plain / 2


@pytest.mark.parametrize("limit", [1, 7])
def test_values_stay_within_the_limit(limit):
    calibration = calibration_of(ModuleNetwork.of(mlp()), [smooth(256, 24)], limit=limit)
    found = decoded(calibration.at(0))
    assert {np.abs(weights.values).max() for weights in found.weights.values()} == {limit}
    assert divergence(calibration, found, [smooth(256, 24)]) < 3 / limit**2


def test_pruned_weights_stay_pruned():
    model = mlp()
    kept = torch.rand(32, 24) < 0.3
    model[0].weight.data *= kept
    values = usual(model, [smooth(256, 24)])[1].weights["0.weight"].values
    assert not values[~kept.numpy()].any()
    assert values[kept.numpy()].astype(bool).mean() > 0.5


def test_what_calibration_never_reached_survives():
    model = nn.Sequential(nn.Embedding(200, 16), mlp(16))
    assert divergence(*usual(model, [torch.randint(100, (256,))]), [torch.arange(100, 200)]) < 0.2
    odd = Odd()
    found = calibration_of(ModuleNetwork.of(odd), smooth(8, 16, 12)).at(100)
    never = torch.from_numpy(found.weights["never.weight"].real)
    assert (never - odd.never.weight).norm() < 0.1 * never.norm()


@pytest.mark.parametrize(("outputs", "least", "most"), [(8, 0.002, 0.01), (200, 0.02, 0.05)])
def test_by_default_an_embedding_may_change_more_than_a_few_quantities(outputs, least, most):
    x = smooth(400, 24)
    small = bcdl.compress(mlp(24, outputs), x[:2], calibration=x)
    assert least < small.check.divergence <= most


def test_each_output_is_kept_in_proportion_to_its_spread():
    model, x = mlp(24, 2), smooth(512, 24)
    model[2].weight.data[0] *= 1e4
    found = usual(model, x[:256].split(32))[1]
    exact = model(x[256:]).detach()
    assert ((found.runner(CPU)(x[256:])[0] - exact).std(0) < 0.15 * exact.std(0)).all()


def test_outputs_that_are_no_numbers_are_refused():
    class Root(nn.Linear):
        def forward(self, x):
            return super().forward(x).sqrt()

    x = smooth(32, 24)
    with pytest.raises(BcdlError, match="not a number"):
        bcdl.compress(Root(24, 2), x, weights_only=True, calibration=x)


def test_a_budget_that_leaves_no_weight_is_refused():
    x = smooth(32, 24)
    with pytest.raises(BcdlError, match="No working model fits in max_bytes=10"):
        bcdl.compress(mlp(), x, calibration=x, max_bytes=10)

"""Each piece of calibration against a slow, obvious way to get the same."""

import pytest
import torch
from piped import criterion_of
from torch import nn
from torch.overrides import TorchFunctionMode

from bcdl.compression.calibrate import lockstep
from bcdl.compression.calibrate.batches import regrouped
from bcdl.compression.calibrate.fisher import measure
from bcdl.compression.calibrate.probes import Probes
from bcdl.compression.calibrate.refit import refit
from bcdl.compression.calibrate.uses import Recogniser, held
from bcdl.compression.network.module import ModuleNetwork
from bcdl.compression.quantize.curvature import Curvature, Sketch
from bcdl.compression.quantize.feedback import round_columns, stages
from bcdl.compression.quantize.layer import Layer, cholesky
from bcdl.tasks.task import Task

CPU = torch.device("cpu")


def runner_of(module):
    return ModuleNetwork.of(module).runner(CPU)


def probes_of(runner, batches, task=None):
    return Probes(runner, batches, criterion_of(runner, batches, task))


class Conv1D(nn.Module):
    """Hugging Face's dense layer, with its inputs on the first axis."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.nf, self.weight = outputs, nn.Parameter(torch.randn(inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x.flatten(0, -2), self.weight).view(*x.shape[:-1], -1)


class ByHand(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = (nn.Linear(6, 6) for _ in range(3))

    def forward(self, x):
        x = self.first(x).relu_()
        return self.last(x + nn.functional.dropout(self.second(x.tanh()), training=False))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(5, 4, bias=False), (2, 3, 5)),
        (lambda: ByHand(5, 5, bias=False), (3, 5)),
        (lambda: Conv1D(5, 5), (2, 3, 5)),
        (lambda: nn.Conv1d(4, 6, 3, 2, 2, 2, groups=2, bias=False), (2, 4, 11)),
        (lambda: nn.Conv2d(3, 4, (2, 3), padding="same", bias=False), (2, 3, 5, 6)),
        (lambda: nn.Conv2d(3, 3, 3, (1, 2), (0, 1), groups=3, bias=False), (2, 3, 5, 6)),
        (lambda: nn.Conv2d(3, 2, 3, padding=1, padding_mode="reflect", bias=False), (2, 3, 4, 4)),
        (lambda: nn.Conv3d(2, 3, 2, bias=False), (2, 2, 3, 4, 5)),
    ],
)
def test_the_inputs_of_a_use_give_its_output(make, shape):
    runner, found = runner_of(make()), []
    recognise = Recogniser(runner)

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            output = function(*args, **kwargs or {})
            if use := recognise(function, args, kwargs or {}):
                found.append((use, use.by_position(output)))
            return output

    with Watch():
        runner(torch.randn(shape))
    ((use, output),) = found
    weight = held(runner, "weight")[0].flatten(1).unflatten(0, (use.groups, -1))
    product = use.inputs(torch.arange(len(output))) @ weight.mT
    torch.testing.assert_close(product.transpose(0, 1).flatten(1), output)


@pytest.mark.parametrize(("rank", "exact"), [(40, True), (12, True), (4, False)])
def test_a_sketch_keeps_the_diagonal_and_overstates_no_direction(rank, exact):
    rows = torch.randn(200, 8) @ torch.randn(8, 30)
    sketch, matrix = Sketch(30, rank, CPU), rows.T @ rows
    for block in rows.split(64):
        sketch.add(block)
    found = sketch.curvature()
    torch.testing.assert_close(found.diagonal, matrix.diagonal(), rtol=1e-3, atol=0)
    assert torch.linalg.eigvalsh(matrix - found.factor @ found.factor.T).min() > -1
    assert ((found.dense() - matrix).norm() < 1e-3 * matrix.norm()) == exact


@pytest.mark.parametrize(
    "task", [Task(), Task(probabilities=True), Task("multilabel"), Task("regression"), None]
)
def test_probes_have_the_curvature_of_the_divergence(task, monkeypatch):
    monkeypatch.setattr("bcdl.compression.calibrate.probes._EVEN", 0)
    layer, x = nn.Linear(4, 3), 3 * torch.randn(5, 4)
    end = nn.Softmax(1) if task and task.probabilities else nn.Identity()
    runner = runner_of(nn.Sequential(layer, end))
    probes, generator = probes_of(runner, [x], task), torch.Generator().manual_seed(0)
    logits, direction = layer(x).detach(), torch.randn(5, 3)

    def moved(by):
        return probes.rows([end(logits + by * direction)], x)

    by = torch.zeros((), requires_grad=True)
    slopes = [torch.autograd.grad(probes.draw(moved(by), generator), by)[0] for _ in range(600)]
    foreseen = 0.05**2 / 2 * float(torch.stack(slopes).square().mean()) / len(x)
    assert float(probes.criterion.losses[0].imitation(*moved(0.05), *moved(0))) == pytest.approx(
        foreseen, rel=0.15
    )


def test_padded_positions_do_not_count():
    class Encoder(nn.Embedding):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids)

    runner, ids = runner_of(Encoder(9, 4)), torch.randint(1, 9, (8, 6))
    ids[:, 2:] = 0
    batches = [{"input_ids": ids, "attention_mask": (ids > 0).long()}]
    effects = measure(
        runner,
        {"weight"},
        batches,
        probes_of(runner, batches, Task("regression", last_axis=True)),
        0,
    )
    strengths = effects["weight"].rows.diagonal
    assert strengths[0] == strengths.min()


def test_words_that_the_inputs_never_call_for_keep_some_precision():
    head, batches = nn.Linear(4, 100), [torch.randn(8, 8, 4)]
    head.bias.data = torch.linspace(-30, 0, 100)
    runner = runner_of(head)
    effects = measure(runner, set(), batches, probes_of(runner, batches, Task(last_axis=True)), 0)
    strengths = effects["weight"].rows.diagonal
    assert strengths[0] > strengths[50] / 2  # though it is e^15 times less likely


def test_the_measured_effect_foretells_what_noise_in_a_layer_does():
    model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.ReLU(True), nn.Flatten(), nn.Linear(48, 5))
    runner, batches = runner_of(model), list(torch.randn(512, 4, 8).split(64))
    probes, x = probes_of(runner, batches, Task()), torch.cat(batches)
    effects = measure(runner, set(), batches, probes, 0)
    (exact,) = runner(x)
    for key, effect in effects.items():
        weight, found = held(runner, key)[0], []
        for _ in range(20):
            noise = 0.01 * torch.randn_like(weight)
            weight += noise
            found.append(float(probes.criterion.losses[0].imitation(*runner(x), exact)))
            weight -= noise
        foreseen = 0.01**2 / 2 * float(effect.rows.diagonal.sum())
        assert sum(found) / 20 == pytest.approx(foreseen, rel=0.25)


def test_each_column_is_rounded_from_its_optimum_given_those_before():
    x = torch.randn(2, 400, 150).double().cumsum(2)
    curvature, target = x.mT @ x, 3 * torch.randn(2, 4, 150).double()
    found = round_columns(target, torch.linalg.cholesky(curvature), 0 * target + 0.1, 5, 1)
    expected = torch.zeros_like(target)
    for j in reversed(range(150)):
        free, done = slice(j + 1), slice(j + 1, None)
        pull = curvature[:, free, done] @ (target - expected)[:, :, done].mT
        best = target[:, :, j] + torch.linalg.solve(curvature[:, free, free], pull)[:, j]
        expected[:, :, j] = nn.functional.softshrink(best, 0.1).round().clamp(-5, 5)
    assert torch.equal(found, expected)


@pytest.mark.parametrize("prior", [0, 1, 1e20, 1e30])
def test_the_cholesky_factor_is_right_and_holds_nothing_subnormal(prior):
    x = torch.randn(80, 20, dtype=torch.float64) * torch.logspace(-22, 0, 20)
    matrix = (x.T @ x + (1e-12 + prior) * torch.eye(20))[None]
    lower, roots = cholesky(matrix.float()), matrix[0].diagonal().sqrt()[:, None]
    exact = torch.linalg.cholesky(matrix)
    torch.testing.assert_close(lower / roots, exact / roots, atol=1e-5, rtol=0)
    assert lower[lower != 0].abs().min() > torch.finfo().tiny


def test_a_wide_beam_finds_the_best_rounding():
    x, target = torch.randn(1, 20, 5).cumsum(2), 2 * torch.rand(1, 50, 5) - 1
    lower, dead = torch.linalg.cholesky(x.mT @ x), torch.full_like(target, 0.05)
    rates = 0.1 * lower[0].diagonal().square()

    def cost(values):
        return ((target - values) @ lower).square().sum(-1) + values.abs() @ rates

    best = cost(torch.cartesian_prod(*[torch.arange(-2.0, 3)] * 5)[:, None]).amin(0)
    greedy, searched = (cost(round_columns(target, lower, dead, 2, n))[0] for n in (1, 32))
    torch.testing.assert_close(searched, best)
    assert greedy.sum() > 1.01 * best.sum()


def test_later_rows_move_as_the_whole_curvature_says():
    rows = Curvature(torch.rand(40) + 0.1, torch.randn(40, 6))
    dense, errors = rows.dense(), torch.randn(40, 1)
    found = list(stages(rows, torch.zeros(40), torch.rand(40)))
    order = torch.cat([stage for stage, _, _ in found])
    assert sorted(order.tolist()) == list(range(40))
    start = 0
    for stage, importance, gain in found:
        done, free, later = order[:start], order[start:], order[start + len(stage) :]
        moves = torch.linalg.solve(dense[free][:, free], dense[free][:, done] @ errors[done])
        carried = rows.factor[done].T @ errors[done]
        torch.testing.assert_close(gain @ carried, moves[: len(stage)], rtol=1e-3, atol=1e-3)
        across = dense[later][:, stage]
        schur = dense[stage][:, stage] - across.T @ torch.linalg.solve(
            dense[later][:, later], across
        )
        torch.testing.assert_close(importance, schur.diagonal(), rtol=1e-3, atol=1e-3)
        start += len(stage)


@torch.no_grad()
def test_lockstep_shows_each_layer_what_a_fresh_pass_would():
    model, batches = Residual(), torch.randn(3, 10, 6)
    changed, exact, seen = runner_of(model), runner_of(model), []
    for key, stops in lockstep.layers(changed, exact, batches, reversed(changed.slots)):
        seen.append(
            (key, [(ours.use.arguments["input"], ours.added) for ours, _ in stops.values()])
        )
        held(changed, key)[0].mul_(-2)
    assert [key for key, _ in seen] == ["first.weight", "second.weight", "last.weight"]
    net = changed.module
    for number, x in enumerate(batches):
        hidden = net.first(x).relu()
        torch.testing.assert_close(seen[1][1][number], (hidden.tanh(), hidden))
        torch.testing.assert_close(seen[2][1][number][0], hidden + net.second(hidden.tanh()))


@torch.no_grad()
def test_an_interrupted_lockstep_unwinds_every_pass():
    left = []

    class Careful(Residual):
        def forward(self, x):
            try:
                return super().forward(x)
            finally:
                left.append(1)

    model, batches = Careful(), torch.randn(3, 10, 6)
    layers = lockstep.layers(runner_of(model), runner_of(model), batches, ["second.weight"])
    next(layers)
    with pytest.raises(KeyboardInterrupt):
        layers.throw(KeyboardInterrupt)
    assert len(left) == 6
    assert not torch.overrides.has_torch_function((batches[0],))


@pytest.mark.parametrize("heeds_mask", [True, False])
def test_padding_is_dropped_only_if_the_model_ignores_it(heeds_mask):
    class Bag(nn.Embedding):
        def forward(self, input_ids, attention_mask):
            return (super().forward(input_ids) * attention_mask[..., None] ** heeds_mask).sum(1)

    mask = (torch.arange(40) < torch.randint(1, 9, (100, 1))).long()
    batch = {"input_ids": torch.randint(9, (100, 40)), "attention_mask": mask}
    runner = runner_of(Bag(9, 4))
    found = regrouped([batch], runner)
    assert len(found) > 4
    assert all(part["attention_mask"].all() for part in found) == heeds_mask
    outputs = torch.cat([runner(part)[0] for part in found])
    torch.testing.assert_close(outputs.sort(0).values, runner(batch)[0].sort(0).values)


@torch.no_grad()
def test_a_refit_is_the_least_squares_fit_to_the_exact_residual_stream(monkeypatch):
    model, x = Residual(), torch.randn(300, 6)
    changed, exact = runner_of(model), runner_of(model)
    held(changed, "first.weight")[0].add_(0.2 * torch.randn(6, 6))
    batches, shares = x.split(100), torch.rand(300) + 0.5
    rows = Curvature.of_diagonal(torch.ones(6))
    emphases = dict(enumerate(shares.split(100)))
    monkeypatch.setattr("bcdl.compression.calibrate.fisher._RIDGE", 0)
    for key, stops in lockstep.layers(changed, exact, batches, ["second.weight"]):
        found = refit(Layer(*held(exact, key), rows, 1.0), stops, emphases, torch.Generator())
    ours, theirs = changed.module.first(x).relu(), model.first(x).relu()
    wanted = theirs + model.second(theirs.tanh()) - ours
    design, roots = nn.functional.pad(ours.tanh(), (0, 1), value=1), shares.sqrt()[:, None]
    best = torch.linalg.lstsq(design * roots, wanted * roots).solution.T
    torch.testing.assert_close(found.weight, best[:, :6], rtol=0, atol=2e-3)
    torch.testing.assert_close(found.bias, best[:, 6], rtol=0, atol=2e-3)

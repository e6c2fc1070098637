"""Thresholds, steps, fine-tuning and budgets, on a small net that really learns."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from piped import KNOWS_LOSS, job_of
from torch import nn

import bcdl
from bcdl.capture.lower import lower
from bcdl.compression import pipeline
from bcdl.compression.data import Data
from bcdl.compression.finetune import objective as tune
from bcdl.compression.network.graph import GraphNetwork
from bcdl.compression.prune.posteriors import Posteriors
from bcdl.compression.quantize.nearest import Quantizer
from bcdl.compression.settings import Tuning
from bcdl.data import mnist
from bcdl.graph import interpreter
from bcdl.runs.commands.summary import estimated_rates, summarise
from bcdl.tasks.task import Task
from bcdl.training.elbo import fit
from bcdl.training.metrics import evaluate, evaluate_file
from bcdl.training.recipe import Recipe

PLAIN, SHORT = Tuning(epochs=0), Tuning(epochs=3, rate_weight=0.1, lr=0.1)


def file(outcome, name):
    return outcome.files[name].file


@pytest.fixture(scope="module")
def data():
    return mnist.load(limit=3000)


@pytest.fixture(scope="module")
def model(data):
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.AvgPool2d(2), nn.Flatten(), nn.Linear(196, 24), nn.ReLU(), nn.Linear(24, 10)
    )
    model = bcdl.convert(net)
    recipe = Recipe(epochs=10, lr=0.01, variance_lr=0.03, kl_weight=0.1)
    list(fit(model, data.train, data.val, recipe))
    return model


@pytest.fixture(scope="module")
def job(model, data):
    def make(checkpoint=None, data=data, **options):
        example, given = data.train.batch(slice(0, 2))[0], Data(data.train, data.val)
        options |= {"signature": data.signature, "checkpoint": checkpoint}
        return job_of(model, example, given, KNOWS_LOSS, **options)

    return make


@pytest.fixture(scope="module")
def compress(job):
    return lambda *args, **options: pipeline.run(job(*args, **options))


@pytest.fixture(scope="module")
def tuned(compress):
    return compress(tune=SHORT)


def test_the_summary_is_that_of_the_file_on_disk(job, tuned, model, data, tmp_path):
    tuned.file.save(tmp_path / "model.bcdl")
    summary = summarise(job(), tuned, data).model_dump()
    logits = bcdl.load(tmp_path / "model.bcdl").predict(data.test.inputs[data.test.rows].numpy())
    assert summary["bytes"] == (tmp_path / "model.bcdl").stat().st_size
    assert summary["test_error"] == pytest.approx(
        100 * np.mean(logits.argmax(1) != data.test.labels.numpy())
    )
    assert summary["dense_bytes"] == 4 * (197 * 24 + 25 * 10)
    stages = {stage["name"]: stage for stage in summary["stages"]}
    assert stages["dense"]["test_error"] == evaluate(model, data.test, Task()).error
    assert stages["pruned"]["test_error"] == stages["shrunk"]["test_error"]
    assert stages["shrunk"]["macs"] < stages["dense"]["macs"]
    assert [name for name, stage in stages.items() if not stage["estimate"]] == ["coded", "tuned"]


def test_fine_tuning_makes_the_file_smaller(compress):
    tuned = compress(tune=Tuning(epochs=5, lr=0.1))
    assert tuned.chosen == "tuned"
    assert file(tuned, "tuned").nbytes < 0.8 * file(tuned, "plain").nbytes


def test_the_plain_method_keeps_the_validation_error(tuned, model, data):
    assert (
        evaluate_file(file(tuned, "plain"), data.val, Task()).error
        <= evaluate(model, data.val, Task()).error + 0.1001
    )


def test_without_tuning_a_posterior_gets_the_papers_method_alone(compress):
    assert list(compress(tune=PLAIN).files) == ["plain"]


def test_the_step_follows_the_posterior(compress, model):
    outcome = compress(step=0.5, threshold=100, tune=PLAIN)
    variance = model[4].posterior().variance.detach().double()
    expected = 0.5 * (variance.numel() / (1 / variance).sum()).sqrt().item()
    last = list(outcome.file.program.layers.values())[-1]
    assert last.weights.step.item() == pytest.approx(expected, rel=1 / 16)  # the grid of steps


def test_bias_correction_cancels_the_mean_shift(model, data):
    dense = GraphNetwork(lower(model, data.train.batch(slice(0, 2))[0], data.signature))
    posteriors = Posteriors.of(model, dense, {})
    few = data.train.subset(slice(0, 500))
    x = few.as_stored().batch(slice(None))[0].numpy()

    def shift(calibration):
        quantised = Quantizer(posteriors, dense, calibration).by_deviation(2)
        hidden = []
        for program in (dense.program, quantised.program):
            index, layer = next(iter(program.layers.items()))
            head = replace(
                program, nodes=program.nodes[: index + 1], output_shape=layer.weights.bias.shape
            )
            hidden.append(interpreter.predict(head, x).mean(0))
        return np.abs(hidden[0][layer.origin.rows] - hidden[1]).max(), layer.weights.bias_step

    (corrected, bias_step), (uncorrected, _) = shift(few), shift(None)
    assert corrected <= 0.51 * bias_step < uncorrected / 2


def test_the_papers_rates(model, data):
    dense = GraphNetwork(lower(model, data.train.batch(slice(0, 2))[0], data.signature))
    posteriors = Posteriors.of(model, dense, {})
    widths = [4 + np.ceil(-np.log2(model[i].posterior().variance.mean().item())) for i in (2, 4)]
    total = 196 * 24 + 240
    assert estimated_rates(posteriors, dense, dense) == pytest.approx(
        {
            "pruning": 1,
            "fast": 32 * total / (196 * 24 * widths[0] + 240 * widths[1]),
            "maximum": 32 * total / (5 * total + 2048),
        }
    )


@pytest.mark.parametrize("options", [PLAIN, SHORT], ids=["plain", "tuned"])
def test_a_size_budget_is_met_and_used(compress, options):
    assert 0.8 * 600 <= compress(max_bytes=600, tune=options).file.nbytes <= 600


@pytest.mark.parametrize("options", [PLAIN, SHORT], ids=["plain", "tuned"])
def test_an_error_budget_is_met_and_used(compress, model, data, options):
    loose, usual = compress(max_error_increase=4, tune=options), compress(tune=options)
    assert (
        evaluate_file(loose.file, data.val, Task()).error
        <= evaluate(model, data.val, Task()).error + 4.0001
    )
    assert loose.file.nbytes < usual.file.nbytes


def test_a_budget_that_cannot_be_met_names_the_nearest(compress):
    with pytest.raises(bcdl.BcdlError, match=r"max_bytes=10\. The nearest was \d+ bytes"):
        compress(max_bytes=10, tune=PLAIN)
    with pytest.raises(bcdl.BcdlError, match=r"nearest added \d+\.\d+ points of .*, at \d+ bytes"):
        compress(max_bytes=200, max_error_increase=0, tune=PLAIN)


def test_a_fixed_width_holds_through_fine_tuning(compress):
    outcome = compress(bits=3, allow_worse=True, tune=SHORT)
    for each in outcome.files.values():
        assert max(np.abs(op.weights.values).max() for op in each.file.program.layers.values()) == 3


def test_a_price_on_multiply_adds_lowers_them(compress):
    free, priced = (compress(max_bytes=700, tune=replace(SHORT, mac_weight=w)) for w in (0, 3))
    assert file(priced, "tuned").macs < 0.8 * file(free, "tuned").macs


def test_distillation_follows_the_teacher(compress, model, data):
    shifted = bcdl.freeze(model, prune=False)
    shifted.register_forward_hook(
        lambda _, __, logits: 10.0 * F.one_hot((logits.argmax(1) + 1) % 10, 10)
    )
    options = Tuning(epochs=4, distill=1, lr=0.5, rate_weight=0.01)
    outcome = compress(teacher=shifted, max_bytes=5000, tune=options)
    taught = replace(data.val, targets=(data.val.targets + 1) % 10)
    assert evaluate_file(file(outcome, "tuned"), taught, Task()).error < 40
    assert outcome.chosen != "tuned"  # validation data saw through it


def test_interrupted_fine_tuning_resumes_to_the_same_bytes(compress, tuned, tmp_path, monkeypatch):
    save = tune.checkpoints.save

    def save_and_stop(path, state):
        save(path, state)
        if state["runs"][SHORT.rate_weight]["round"]:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(tune.checkpoints, "save", save_and_stop)
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                compress(tmp_path / "tuning.pt", tune=SHORT)
    assert (
        file(compress(tmp_path / "tuning.pt", tune=SHORT), "tuned").content
        == file(tuned, "tuned").content
    )


def test_a_checkpoint_of_another_net_is_not_resumed(compress, tuned, tmp_path):
    compress(tmp_path / "tuning.pt", threshold=0, tune=replace(SHORT, epochs=1))
    assert (
        file(compress(tmp_path / "tuning.pt", tune=SHORT), "tuned").content
        == file(tuned, "tuned").content
    )


def test_fine_tuning_runs_on_each_device(compress, model, data, device):
    outcome = compress(
        data=data.to(device), tune=replace(SHORT, distill=0.5, mac_weight=0.01, dropout=0.02)
    )
    assert (
        evaluate_file(file(outcome, "tuned"), data.val, Task()).error
        < evaluate(model, data.val, Task()).error + 3
    )

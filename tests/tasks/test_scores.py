"""Scores and losses against their definitions."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.special import expit, rel_entr, softmax

from bcdl import BcdlError
from bcdl.tasks.losses import Losses
from bcdl.tasks.scores import score
from bcdl.tasks.task import IGNORED, Task
from bcdl.tasks.weighting import class_weights


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def in_batches(task, outputs, targets):
    return score(task, zip(np.array_split(outputs, 3), np.array_split(targets, 3), strict=True))


@pytest.mark.parametrize("probabilities", [False, True])
def test_classes(rng, probabilities):
    logits, labels = 3 * rng.normal(size=(500, 4)), rng.choice(4, 500, p=[0.7, 0.2, 0.1, 0])
    p = softmax(logits, 1)
    confidence, correct = p.max(1), p.argmax(1) == labels
    task = Task(names=tuple("abcd"), probabilities=probabilities)
    scores = in_batches(task, p if probabilities else logits, labels)
    recall = {name: 100 * correct[labels == k].mean() for k, name in enumerate("abc")}
    assert scores.error == pytest.approx(100 * (1 - correct.mean()))
    assert scores.metrics.recall == pytest.approx(recall)
    assert scores.metrics.balanced_error == pytest.approx(100 - np.mean([*recall.values()]))
    assert scores.blind_error == pytest.approx(100 * np.mean(labels != 0))
    assert scores.nll == pytest.approx(-np.log(p[np.arange(500), labels]).mean())
    counts, sure, right = (
        np.histogram(confidence, 15, (0, 1), weights=weights)[0]
        for weights in (None, confidence, correct.astype(float))
    )
    assert scores.ece == pytest.approx(np.abs(sure - right).sum() / 500)
    filled = np.stack([counts, sure, right], 1)[counts > 0]
    filled[:, 1:] /= filled[:, :1]
    bins = [[b["count"], b["confidence"], b["accuracy"]] for b in scores.calibration]
    np.testing.assert_allclose(bins, filled)


def test_certain_answers_fall_in_the_last_bin():
    scores = score(Task(), [(np.float32([[200, 0], [200, 0]]), np.array([0, 1]))])
    assert (scores.error, scores.nll, scores.ece) == (50, 100, 0.5)
    assert scores.calibration == [{"confidence": 1, "accuracy": 0.5, "count": 2}]


@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize(("kind", "shape"), [("binary", (300,)), ("multilabel", (300, 3))])
def test_yes_or_no(rng, kind, shape, probabilities):
    logits, yes = rng.normal(size=shape), rng.random(shape) < 0.3
    outputs, task = expit(logits) if probabilities else logits, Task(kind, (), probabilities)
    scores = in_batches(task, outputs, yes.astype(float))
    nll = -np.log(np.where(yes, expit(logits), expit(-logits))).mean()
    found = 100 * ((logits > 0) & yes).sum(0) / yes.sum(0)
    assert scores.error == pytest.approx(100 * np.mean((logits > 0) != yes))
    assert scores.nll == pytest.approx(nll)
    assert [*scores.metrics.recall.values()][-found.size :] == pytest.approx(found.ravel())
    assert Losses(task).fit(torch.tensor(outputs), torch.tensor(yes)).item() == pytest.approx(nll)


def test_each_regression_output_counts_by_its_own_variance(rng):
    targets = rng.normal(size=(300, 2)) * [1000, 0.01] + [1e5, 0]
    outputs = targets + rng.normal(size=(300, 2)) * [100, 0.005]
    metrics = in_batches(Task("regression", ("big", "small")), outputs, targets).metrics
    mse = np.square(outputs - targets).mean(0)
    big, small = 1 - mse / targets.var(0)
    assert [*metrics.rmse.values()] == pytest.approx(mse**0.5)
    assert metrics.r2 == pytest.approx({"big": big, "small": small})
    assert metrics.error == pytest.approx(100 * np.mean(mse / targets.var(0)))


@pytest.mark.parametrize("last_axis", [False, True])
def test_answers_at_many_positions_are_torchs(last_axis):
    logits, labels = torch.randn(6, 4, 3, 5), torch.randint(4, (6, 3, 5))
    labels[0, 0] = IGNORED
    expected = F.cross_entropy(logits, labels).item()
    task, outputs = Task(last_axis=last_axis), logits.movedim(1, -1) if last_axis else logits
    assert Losses(task).fit(outputs, labels).item() == pytest.approx(expected)
    assert in_batches(task, outputs.numpy(), labels.numpy()).nll == pytest.approx(expected)


def test_imitation_is_the_kl_divergence(rng):
    ours, theirs = rng.normal(size=(2, 50, 4))
    kl = 9 * rel_entr(softmax(theirs / 3, 1), softmax(ours / 3, 1)).sum(1).mean()
    p, q = expit(theirs), expit(ours)
    pair = torch.tensor(ours), torch.tensor(theirs)
    assert Losses(Task()).imitation(*pair, heat=3).item() == pytest.approx(kl)
    expected = (rel_entr(p, q) + rel_entr(1 - p, 1 - q)).mean()
    assert Losses(Task("multilabel")).imitation(*pair).item() == pytest.approx(expected)


def test_a_detector_of_a_rare_class_is_not_at_chance(rng):
    labels = (rng.random(2000) < 0.02).astype(int)
    detector = np.where(labels, 1, np.where(rng.random(2000) < 0.1, 1, -1))
    scores = score(Task("binary"), [(detector, labels)])
    assert scores.error > scores.blind_error
    assert not scores.at_chance
    assert score(Task("binary"), [(rng.normal(size=2000), labels)]).at_chance


def test_class_weights():
    task, labels = Task(names=("a", "b")), np.repeat([0, 1], [96, 6])
    for given, ratio in (("balanced", 16), ("auto", 2), ({"b": 3}, 3), ([2, 1], 0.5)):
        weights = class_weights(given, task, 2, labels)
        assert (weights[1] / weights[0], weights[labels].mean()) == pytest.approx((ratio, 1))
    assert class_weights("auto", task, 2, labels[80:]) is None
    for given in ({"c": 1}, [1], [1, -1], "even"):
        with pytest.raises(BcdlError, match="class_weights"):
            class_weights(given, task, 2, labels)

"""The comparison against scipy and plain formulas, and the verdict that it gives."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from programs import Builder
from scipy.special import expit, rel_entr, softmax
from scipy.stats import entropy

import bcdl
from bcdl.codec import file
from bcdl.graph import ops
from bcdl.graph.program import Signature
from bcdl.tasks.check import CALIBRATION, GIVEN, Check, Tolerance, compare
from bcdl.tasks.comparison import Tally
from bcdl.tasks.outputs import outputs_of
from bcdl.tasks.task import IGNORED, Task


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def compared(task, expected, found, targets=None):
    tally = Tally(outputs_of(task, [[expected]]))
    for rows in np.array_split(np.arange(len(expected)), 3):
        tally.add([expected[rows]], [found[rows]], None if targets is None else targets[rows])
    return tally.comparison()


def verdict(task, expected, found, **options):
    return compare(task, [expected], [found], what="export", **options).verdict


def test_classes_against_scipy(rng):
    theirs, y = rng.normal(size=(300, 4)), rng.integers(4, size=300)
    ours, y[:9] = theirs + 0.3 * rng.normal(size=theirs.shape), IGNORED
    p, q, found = softmax(theirs, 1), softmax(ours, 1), compared(Task(), theirs, ours, y)
    nats = rel_entr(p, q).sum(1).mean()
    assert found.divergence == pytest.approx(nats)
    assert found.drift == pytest.approx(100 * nats / entropy(p, p.mean(0), axis=1).mean())
    wrong = [each.argmax(1) != y for each in (p, q)]
    assert found.errors == pytest.approx([100 * each[9:].mean() for each in wrong])
    assert found.parts["2"][2:] == pytest.approx([100 * each[y == 2].mean() for each in wrong])


def test_labels_against_scipy(rng):
    theirs = rng.normal(size=(300, 3))
    ours = theirs + 0.3 * rng.normal(size=theirs.shape)
    p, q, found = expit(theirs), expit(ours), compared(Task("multilabel"), theirs, ours)
    assert found.divergence == pytest.approx((rel_entr(p, q) + rel_entr(1 - p, 1 - q)).mean())
    assert found.errors[1] == pytest.approx(100 * np.mean((p > 0.5) != (q > 0.5)))
    assert found.parts["not 1"].after == pytest.approx(100 * np.mean(q[p[:, 1] < 0.5, 1] > 0.5))


def test_quantities_against_the_formula(rng):
    y = rng.normal(size=(300, 2)) * [1e4, 1e-3] + [1e7, 0]
    theirs, ours = (y + share * y.std(0) * rng.normal(size=y.shape) for share in (0.1, 0.2))
    found = compared(Task("regression"), theirs, ours, y)
    errors = [100 * np.mean(np.square(each - y).mean(0) / y.var(0)) for each in (theirs, ours)]
    assert found.errors == pytest.approx(errors)
    assert found.drift == pytest.approx(
        100 * np.mean(((ours - theirs) ** 2).mean(0) / theirs.var(0))
    )


@pytest.mark.parametrize("axis", [1, 2, 3])
def test_a_small_part_cannot_hide_behind_large_ones_on_any_axis(rng, axis):
    theirs = rng.random((64, 5, 5, 6)) * [640, 640, 640, 640, 1, 1]
    ours = theirs.copy()
    ours[..., 4:] = 0.5
    theirs, ours = np.moveaxis(theirs, 3, axis), np.moveaxis(ours, 3, axis)
    assert verdict(None, theirs, ours) == "worse"
    assert verdict(None, theirs, 1.001 * theirs) == "close"


def test_nor_in_a_further_output(rng):
    first, second = rng.normal(size=(2, 64, 100))
    second[:, 7] *= 1e-4
    check = compare(Task(), [first, second], [first, second * (np.arange(100) != 7)], what="C")
    assert (check.verdict, check.worst.name) == ("worse", "7 of tensor 2")


def test_a_unit_that_is_nearly_never_active_goes_by_the_others(rng):
    theirs = rng.normal(size=(64, 20)).clip(0)
    theirs[:, 3], theirs[0, 3] = 0, 0.001
    assert verdict(None, theirs, theirs + 0.002) == "close"


def test_a_flipped_example_of_a_small_class_is_no_loss():
    y = np.repeat([0, 1], [10, 1000])
    said = y.copy()
    said[0], said[-100:] = 1, 0
    losses = compared(Task(), np.eye(2)[y], np.eye(2)[said], y).losses
    assert losses["0"] < 0 < 8 < losses["1"]


def test_answers_that_were_a_toss_up_lose_no_class(rng):
    theirs = np.zeros((400, 50))
    theirs[np.arange(400)[:, None], np.arange(400)[:, None] % 10 * 5 + np.arange(3)] = 8
    found = compared(Task(), theirs, theirs + 0.05 * rng.normal(size=theirs.shape))
    assert found.errors[1] > 50
    assert found.rises["class"] == 0 < found.drift < 0.1


@pytest.mark.parametrize("task", [None, Task()])
@pytest.mark.parametrize("spoilt", [np.nan, np.inf])
def test_what_is_not_finite_is_worse(rng, task, spoilt):
    theirs = rng.normal(size=(20, 3))
    ours = theirs.copy()
    ours[3, 1] = spoilt
    assert verdict(task, theirs, ours) == verdict(task, theirs, ours, exact=True) == "worse"


def test_an_exact_export_may_differ_by_round_off_alone(rng):
    theirs = rng.normal(size=(4, 2)) * [640, 1] + [1e4, 0]
    assert verdict(Task(), theirs, theirs * (1 + 1e-6), exact=True) == "close"
    assert verdict(Task(), theirs, theirs + np.array([0, 0.05]), exact=True) == "worse"


def test_outputs_that_differ_in_size_are_named():
    with pytest.raises(bcdl.BcdlError, match="size of the model's outputs"):
        verdict(None, np.ones((9, 4)), np.ones((8, 4)))


def test_steering_measures_choose_and_give_no_verdict():
    tolerance = Tolerance({"error": 0.5}, {"divergence": 0.01})
    assert tolerance.used({"error": 0.25, "divergence": 1}) == 100
    assert not tolerance.is_worse({"error": 2.5, "divergence": 1})
    assert tolerance.is_worse({"error": 2.6, "divergence": 0})


@pytest.mark.parametrize(
    "check",
    [
        Check("close", 0, True, 1.75, 2.5, data=GIVEN),
        Check("worse", 0, False, 0, 37.5, data=CALIBRATION, measure="answers"),
        Check("close", measure="metric", metrics=(-0.875, 3)),
        Check("unchecked"),
    ],
)
def test_the_verdict_travels_in_the_file(check):
    b = Builder(Signature((3,)))
    b.add(ops.Dense(b.weights((2, 3))), 0)
    content = file.encode(b.program()).content
    stamped = file.with_check(content, replace(check, examples=77))
    assert (len(stamped), bcdl.CompressedModel(stamped).check) == (len(content), check)


def test_a_worse_error_keeps_its_file_between_processes():
    error = pickle.loads(pickle.dumps(bcdl.WorseError("Much worse.", b"file")))
    assert (str(error), error.model) == ("Much worse.", b"file")

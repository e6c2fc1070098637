"""The last check says what it could not see, and bad arguments get a message."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from piped import job_of
from torch import nn

import bcdl
from bcdl.compression.data import Data
from bcdl.compression.evaluate.criterion import Scoring
from bcdl.compression.network.module import ModuleNetwork
from bcdl.data.given import spooled

UNTUNED = bcdl.Tuning(epochs=0)


def finder(finds_rare=True):
    """Classes 0 and 1 go by the first input's sign. The second input marks class 2."""
    net = nn.Linear(2, 3, bias=False).requires_grad_(False)
    net.weight[:] = torch.tensor([[-1.0, 0], [1, 0], [0, 10 * finds_rare]])
    return net


@pytest.fixture
def x():
    x = torch.randn(1500, 2) * torch.tensor([1, 0])
    x[:14, 1] = 1
    return x


@pytest.mark.parametrize("form", ["numbers", "one-hot", "labels", "none", "unsaid"])
def test_a_lost_rare_class_is_seen_however_the_targets_come(x, form):
    outputs = finder()(x)
    y = {
        "numbers": outputs.argmax(1),
        "one-hot": F.one_hot(outputs.argmax(1)).float(),
        "labels": (outputs > 0).float(),
    }.get(form)
    data = x if y is None else (x, y)
    examples = spooled("data", data, x[:1], finder(), labelled=y is not None, any_shape=False)
    train, val = examples.subset(slice(0, 1200)), examples.subset(slice(1200, None))
    scoring = Scoring({"labels": "multilabel", "unsaid": None}.get(form, "classification"))
    job = job_of(finder(), x[:1], Data(train, val), scoring, weights_only=True)
    check = job.evaluator.check(ModuleNetwork.of(finder(finds_rare=False)))
    assert check.verdict == "worse"
    assert form == "unsaid" or check.file_error == 0
    assert form == "unsaid" or "'2', recall 100.0% to 0.0%, counting training" in str(check)


def test_classes_with_too_few_held_out_examples_are_named(x):
    y = finder()(x).argmax(1)
    few, enough = (
        bcdl.compress(finder(), x[:1], val_data=(x[start:], y[start:]), bits=8).check
        for start in (7, 6)
    )
    assert str(few).endswith("Too few examples (under 8) to check class '2'.")
    assert "Too few" not in str(enough)
    assert "training" not in str(few)


def test_a_handful_of_examples_checks_nothing(x):
    with pytest.warns(UserWarning, match="Unchecked: there was too little data"):
        assert bcdl.compress(finder(), x[:1], calibration=x[:4]).check.verdict == "unchecked"


def test_keywords_are_stored_in_the_order_of_forward(x):
    class Pair(nn.Linear):
        def forward(self, a, b):
            return super().forward(a - 2 * b)

    net, b = Pair(2, 2).requires_grad_(False), torch.randn_like(x)
    small = bcdl.compress(net, {"b": b, "a": x}, calibration={"b": b, "a": x}, bits=12)
    np.testing.assert_allclose(small.predict(x, b), net(x, b), atol=0.05)


def test_float_signs_beside_logits_ask_for_the_task(x):
    net = nn.Linear(2, 1).requires_grad_(False)
    net.weight *= 100
    with pytest.raises(bcdl.BcdlError, match="Classes are numbered from 0"):
        bcdl.compress(net, x[:1], data=(x, net(x).sign()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "bce"}, "loss must be a function"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"loss": nn.BCEWithLogitsLoss()}, "loss fails on outputs of shape"),
        ({"metric": lambda outputs, targets: np.nan}, "metric gives nan"),
        ({"class_weights": 3.0}, "must be 3 numbers"),
        ({"max_bytes": "2kB"}, "must be a number"),
        ({"teacher": nn.Linear(2, 5), "tune": bcdl.Tuning(distill=1)}, "teacher's outputs"),
    ],
)
def test_a_bad_argument_is_named(x, options, message):
    data = x, finder()(x).argmax(1)
    with pytest.raises(bcdl.BcdlError, match=message):
        bcdl.compress(finder(), x[:1], data=data, weights_only=True, **options)


def test_a_loss_takes_class_numbers_in_a_column(x):
    data = x, finder()(x).argmax(1, keepdim=True)
    small = bcdl.compress(finder(), x[:1], data=data, loss=F.cross_entropy, tune=UNTUNED, step=1)
    assert small.check.verdict == "close"


def test_targets_that_are_all_skipped_are_refused(x):
    with pytest.raises(bcdl.BcdlError, match="Every validation target is -100"):
        bcdl.compress(finder(), x[:1], data=(x, torch.full((len(x),), -100)), weights_only=True)


@pytest.mark.parametrize("class_weights", [None, "balanced"])
def test_calibration_is_checked_on_labelled_validation_data(x, class_weights):
    options = {"val_data": (x, finder()(x).argmax(1)), "class_weights": class_weights}
    small = bcdl.compress(finder(), x[:1], calibration=x[:200], weights_only=True, **options)
    assert (small.task, small.check.labelled, small.check.verdict) == (bcdl.Task(), True, "close")


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_recurrent_layers_outputs_are_compared_by_unit(batch_first):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(2, 3, bidirectional=True, batch_first=batch_first)

        def forward(self, x):
            return self.lstm(x if batch_first else x.transpose(0, 1))[0]

    batches = [torch.randn(24, length, 2) for length in (4, 7)]
    small = bcdl.compress(Encoder(), batches[0], calibration=batches, weights_only=True, bits=8)
    assert small.check.verdict == "close"


def test_calibration_on_one_input_repeated_is_refused():
    x = torch.ones(50, 8)
    with pytest.raises(bcdl.BcdlError, match="all the same"):
        bcdl.compress(nn.Linear(8, 3), x[:1], weights_only=True, calibration=x)


def test_a_metric_that_is_higher_for_the_better_model_is_refused(x):
    def accuracy(outputs, targets):
        return (outputs.argmax(1) == targets).float().mean()

    with pytest.raises(bcdl.BcdlError, match="lower for a better model"):
        bcdl.compress(finder(), x[:1], data=(x, finder()(x).argmax(1)), metric=accuracy)


def test_calibration_keeps_a_small_bias_beside_a_huge_one():
    net, x = nn.Linear(6, 2).requires_grad_(False), torch.randn(600, 6)
    net.weight *= torch.tensor([[5e4], [0.01]])
    net.bias[:] = torch.tensor([3e5, 0.05])
    miss = bcdl.compress(net, x[:1], calibration=x).predict(x) - net(x).numpy()
    assert (np.square(miss).mean(0) < 0.01 * net(x).var(0).numpy()).all()

"""`bcdl.compress` on the kinds of output and target that users' own tasks have."""

import numpy as np
import pytest
import torch
from piped import run
from torch import nn

import bcdl
from bcdl.compression.data import Data
from bcdl.data.examples import Examples

PLAIN = bcdl.Tuning(epochs=0)


@pytest.fixture
def x():
    return torch.randn(600, 6)


def net_of(outputs, *ending):
    return nn.Sequential(nn.Linear(6, 16, False), nn.Tanh(), nn.Linear(16, outputs, False), *ending)


def error_of(file, x, y):
    return 100 * np.mean(file.predict(x).argmax(1) != y.numpy())


@pytest.mark.parametrize(("ending", "middle"), [([], 0), ([nn.Sigmoid()], 0.5)])
def test_an_error_budget_holds_for_a_single_output(x, ending, middle):
    net = net_of(1, *ending)
    y = net(x) > middle
    file = bcdl.compress(net, x, val_data=(x, y.long()), max_error_increase=1)
    assert 0 < np.mean((file.predict(x) > middle) != y.numpy()) <= 0.01


def test_a_final_softmax_changes_no_choice(x):
    net = net_of(3)
    data = x, net(x).argmax(1)
    bare, soft = (
        bcdl.compress(n, x, val_data=data) for n in (net, nn.Sequential(net, nn.Softmax(1)))
    )
    np.testing.assert_allclose(soft.predict(x), torch.tensor(bare.predict(x)).softmax(1), atol=1e-6)


def test_doubles_columns_and_inference_mode_give_the_same_file(x):
    net = net_of(3)
    y, options = net(x).argmax(1), {"tune": bcdl.Tuning(epochs=1, distill=0.5), "max_bytes": 150}
    expected = bcdl.compress(net, x, data=(x, y), teacher=net, **options).content
    with torch.inference_mode():
        assert bcdl.compress(net, x, data=(x, y[:, None]), **options).content == expected
    net, x = net.double(), x.double()
    assert bcdl.compress(net, x, data=(x, y), teacher=net, **options).content == expected


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (x, y + 1), "classes from 0 to 2.*from 1 to 3"),
        (lambda x, y: (x, y + 0.5), "cannot be compared with targets of shape"),
        (lambda x, y: (x, y[1:]), "600 inputs beside 599 targets"),
        (lambda x, y: (x[:, 1:], y), r"shape \(5,\), but example_input has \(6,\)"),
        (lambda x, y: x, "go in calibration"),
        (lambda x, y: (x / 0, y), "NaN or infinity"),
    ],
)
def test_data_that_does_not_fit_is_explained(x, spoil, message):
    with pytest.raises(bcdl.BcdlError, match=message):
        bcdl.compress(net_of(3), x, data=spoil(x, torch.arange(len(x)) % 3))


def test_tuning_never_does_worse_within_a_budget_than_the_plain_method(x):
    net = net_of(3)
    y = net(x).argmax(1)
    plain, tuned = (
        bcdl.compress(net, x, data=(x, y), val_data=(x, y), max_bytes=110, tune=tune)
        for tune in (PLAIN, bcdl.Tuning(epochs=1, lr=5))
    )
    assert error_of(tuned, x, y) <= error_of(plain, x, y)


@pytest.mark.parametrize("fixed", [{"bits": 12}, {"step": 0.01}])
def test_a_fine_step_holds_through_tuning(x, fixed):
    net = net_of(2)
    exact, options = net(x).detach(), bcdl.Tuning(epochs=2, lr=1e-9)
    stages = run(net, x, Data(*[Examples.whole(x, exact + 0.1)] * 2), **fixed, tune=options)
    assert (
        np.linalg.norm(stages.files["tuned"].file.predict(x) - exact.numpy()) < 0.002 * exact.norm()
    )


def test_a_useless_result_is_pointed_out(x):
    net = net_of(3)
    y = net(x).argmax(1)
    with pytest.raises(bcdl.WorseError, match=r"much worse.*Worst: class.*bits=2"):
        bcdl.compress(net, x, val_data=(x, y), bits=2)
    with pytest.warns(UserWarning, match="no better than a constant"):
        bcdl.compress(net, x, val_data=(x, (y + 1) % 3))
    with pytest.raises(bcdl.WorseError):  # wrong labels are no excuse
        bcdl.compress(net, x, val_data=(x, (y + 1) % 3), bits=2)


def test_the_kl_of_a_half_model_is_finite():
    assert bcdl.kl(bcdl.convert(nn.Sequential(nn.Linear(200, 200))).half()).isfinite()

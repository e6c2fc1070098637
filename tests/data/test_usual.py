from pathlib import Path

import numpy as np
import pytest
from programs import Builder

from bcdl.data import mnist
from bcdl.data.usual import measure_usual, suspicion, unusual
from bcdl.errors import BcdlError
from bcdl.graph.ops import Affine, Take
from bcdl.graph.program import Column, Signature, Usual

DIGITS = np.load(Path(mnist.__file__).with_name("mnist.npz"))["x_test"][:300]
RANDOM = np.random.default_rng(0)
TABLE = RANDOM.lognormal(size=(300, 4)) * [0.01, 1, 40, 1e4]
TABLE[::2, 3] = 0


def signature(x, **keys):
    return Signature(x.shape[1:], usual=measure_usual(np.array_split(x, 7)), **keys)


def test_batches_give_the_range_and_mean_of_the_whole():
    assert signature(DIGITS).usual == pytest.approx(Usual(0, DIGITS.mean(), 255))


@pytest.mark.parametrize(
    ("x", "keys"),
    [
        (DIGITS, {"layout": "grey", "pixels": True}),
        (255 - DIGITS, {"layout": "grey", "pixels": True}),
        (DIGITS / 255, {"layout": "grey"}),
        (TABLE, {}),
        (RANDOM.normal(size=(300, 3)), {}),
    ],
)
def test_ordinary_examples_pass_alone_and_together(x, keys):
    known = signature(x[:200], **keys)
    assert not any(unusual(batch, known) for batch in [x, *x[:200, None]])


@pytest.mark.parametrize(
    ("trained", "given", "message"),
    [
        (DIGITS, 255 - DIGITS[:1], "mostly light"),
        (255 - DIGITS, DIGITS[:1], "mostly dark"),
        (DIGITS / 255, 1 - DIGITS[:1] / 255, "mostly light"),
        (DIGITS, DIGITS[:1] / 255, "run from 0 to 1"),
        (DIGITS, (DIGITS[:1] - 33.0) / 78, "scaling"),
        (DIGITS / 255, DIGITS[:1], "run from 0 to 255"),
        (DIGITS / 255, DIGITS[:1] / 127.5 - 1, "scaling"),
        (TABLE, (TABLE - TABLE.mean(0)) / TABLE.std(0), "scaling"),
    ],
)
def test_inputs_on_another_scale_are_noticed(trained, given, message):
    keys = {"layout": "grey", "pixels": trained.dtype == np.uint8} if trained.ndim == 3 else {}
    assert message in unusual(given, signature(trained, **keys))


def table_model():
    """It ignores its first column, and standardises the others: 101,325 ± 500 and 20 ± 5."""
    b = Builder(Signature((3,), columns=(Column("unused"), Column("pressure"), Column("heat"))))
    taken = b.add(Take(np.array([False, True, True])), 0)
    b.add(Affine(np.float32([1 / 500, 1 / 5]), np.float32([-202.65, -4])), taken)
    return b.program(), RANDOM.normal([0, 101_325, 20], [1, 500, 5], (200, 3))


@pytest.mark.parametrize(
    ("scale", "shift", "rows", "name"),
    [
        (1, [0, 0, 273], 1, "heat"),
        ([1, 1, 1.8], [0, 0, 32], 200, "heat"),
        ([1, 0.01, 1], 0, 1, "pressure"),
        ([1, 1, 0.001], 0, 200, "heat"),
    ],
)
def test_one_column_in_other_units_is_named(scale, shift, rows, name):
    program, x = table_model()
    assert not any(suspicion(batch * [1e6, 1, 1], program) for batch in [x, *x[:, None]])
    assert f"Column '{name}'" in suspicion(x[:rows] * scale + shift, program)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_missing_input_is_an_error_that_names_its_row(value):
    program, x = table_model()
    x[7, 2] = value
    with pytest.raises(BcdlError, match=r"input\[7\] holds NaN"):
        suspicion(x, program)

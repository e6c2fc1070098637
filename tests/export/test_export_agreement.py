"""numpy, torch, onnxruntime and compiled C give the same outputs."""

from pathlib import Path

import numpy as np
import pytest
from programs import BY_HAND, batches_for, every_op, inputs_for, listed, random_program
from runtimes import in_c, in_onnxruntime, in_torch

import bcdl
from bcdl.graph.interpreter import predict

RESULTS = sorted((Path(__file__).parents[2] / "docs/results").glob("lenet*.bcdl"))
RUNTIMES = [in_c, in_onnxruntime, in_torch]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=False, strict=True)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(
    "build", [pytest.param(f, marks=[pytest.mark.slow] * (f is every_op)) for f in BY_HAND]
)
def test_programs_built_by_hand(build, runtime, tmp_path):
    program = build()
    x, *others = batches_for(program, 5)
    outputs = runtime(program, x, tmp_path, others=others), predict(program, x, *others)
    for actual, expected in zip(*map(listed, outputs), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    "seed", [0, 1, 2, 3, *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 12))]
)
def test_random_graphs(seed, tmp_path):
    program = random_program(seed, length=24)
    x = inputs_for(program, 3)
    expected = predict(program, x)
    assert_close(in_c(program, x, tmp_path, flags=["-O0"]), expected)
    assert_close(in_onnxruntime(program, x, tmp_path), expected)


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(p, id=p.stem, marks=[pytest.mark.slow] * ("tiny" not in p.stem))
        for p in RESULTS
    ],
)
def test_mnist_through_the_published_files(path, tmp_path):
    with np.load(Path(bcdl.__file__).parent / "data/mnist.npz") as mnist:
        images = mnist["x_test"][::10].astype(np.float32)
    model = bcdl.load(path)
    expected = model.predict(images)
    second, first = np.sort(expected)[:, -2:].T
    clear = first - second > 1e-3
    assert clear.sum() > 990
    for runtime in RUNTIMES:
        logits = runtime(model.program, images, tmp_path)
        np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=1e-4)
        np.testing.assert_array_equal(logits.argmax(1)[clear], expected.argmax(1)[clear])

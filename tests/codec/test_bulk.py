"""The coder for large arrays: its bytes, its sizes, and what it does with forged input."""

import hashlib
import runpy
import tracemalloc
from pathlib import Path
from random import Random
from types import SimpleNamespace

import bulk_oracle
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.stats import norm

from bcdl import BcdlError
from bcdl.codec import ans, bulk, bulk_stream, numbers
from bcdl.codec.bulk_stream import Writer
from bcdl.codec.grids import Grid
from bcdl.codec.version1 import LaneDecoder
from bcdl.graph.weights import Weights

TESTS = Path(__file__).parents[1]
fuzz = SimpleNamespace(**runpy.run_path(str(TESTS.parent / "scripts/fuzz.py")))


@pytest.fixture(params=["installed", "plain Python"])
def either_coder(request, monkeypatch):
    if request.param == "plain Python":
        for name in ("AnsCoder", "Categorical", "Uniform"):
            monkeypatch.setattr(bulk_stream, name, getattr(ans, name))
        monkeypatch.setattr(bulk_stream, "_uniform", ans.Uniform)


def noise(*shape):
    """Nearly normal, with a deviation of 1, and the same numbers under every version of numpy."""
    content = hashlib.shake_128(repr(shape).encode()).digest(4 * int(np.prod(shape)))
    return (np.frombuffer(content, np.uint8).reshape(*shape, 4).sum(axis=-1) - 510.0) / 148


def whole(values):
    return np.rint(values).clip(-32767, 32767).astype(np.int32)


def cycle(count, *values):
    return np.resize(values, count)


def filters(*shape, scale=1.0):
    return whole(scale * (noise(*shape, 1, 1) + noise(*shape, 3, 1) / 2 + noise(*shape, 3, 3) / 2))


# Each array, the parts of the format that it must use, and its bytes' length and SHA-256.
PINNED = {
    "scales": (
        whole(noise(60, 90) * cycle(60, 0, 0.3, 1, 4)[:, None] * cycle(90, 1, 0, 3, 1, 9)),
        {"row scale", "column scale", "empty row", "empty column"},
        "1469 d891e794bbadef3e",
    ),
    "leans": (
        whole(noise(70, 80) + cycle(70, -1, 0, 1)[:, None] + cycle(80, 0.7, -0.7)),
        {"row lean", "column lean"},
        "1559 6792ad1830b00c11",
    ),
    "filters": (filters(12, 20, scale=2), {"prediction"}, "769 4a2826dbc0ea0be5"),
    "gains": (whole(3000 + 40 * noise(1, 300)), {"centre"}, "300 3e2a8de04ae63481"),
    "16 bits": (whole(15000 * noise(400, 1)), set(), "828 f7a9102e9ded9cb0"),
    "zeros": (np.zeros((100, 100), np.int32), {"padding", "empty row"}, "20 f7e9d03c0f35ada2"),
}


@pytest.mark.parametrize("name", PINNED)
def test_the_bytes_are_pinned_and_follow_the_specification(name, either_coder):
    values, parts, pin = PINNED[name]
    content = bulk.encode(values)
    weights, used = bulk_oracle.decode(content, values.shape)
    assert weights == values.ravel().tolist()
    assert parts <= used
    assert f"{len(content)} {hashlib.sha256(content).hexdigest()[:16]}" == pin


def round_trip(values):
    content = bulk.encode(values)
    decoded = bulk.decode(memoryview(content), values.shape)
    np.testing.assert_array_equal(decoded, values, strict=True)
    return content


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    arrays(
        np.int32,
        array_shapes(min_dims=2, max_dims=2, min_side=0, max_side=20)
        | array_shapes(min_dims=3, max_dims=5, max_side=5),
        elements=st.integers(-32767, 32767) | st.sampled_from([0, 1, -1, 15, -16, 32767, -32767]),
    )
)
def test_any_array(values):
    content = round_trip(values)
    if values.size:
        assert bulk_oracle.decode(content, values.shape)[0] == values.ravel().tolist()


def test_weights_as_far_as_can_be_from_their_centre_or_prediction():
    values = filters(8, 30, scale=20000)
    values[0, 0, 0] = 32767, -32767, 32767
    round_trip(values)
    round_trip(np.int32([[32767] * 30 + [-32767]]))


def test_a_weight_past_the_limit_is_not_written():
    with pytest.raises(BcdlError, match="a weight: 32,768 is past"):
        bulk.encode(np.int32([[1, -32768]]))


@pytest.mark.parametrize("scale", [0.25, 1, 30, 1000])
@pytest.mark.parametrize("shape", [(64, 96), (700, 500)])
def test_the_size_is_near_what_knowing_every_weights_distribution_would_give(shape, scale):
    rng = np.random.default_rng(0)
    deviation = scale * np.outer(*(rng.lognormal(0, 0.5, lines) for lines in shape))
    mean = deviation * rng.normal(0, 0.5, shape[1])
    values = whole(rng.normal(mean, deviation))
    distance = np.abs(values - mean)
    chance = norm.sf(distance - 0.5, 0, deviation) - norm.sf(distance + 0.5, 0, deviation)
    ideal = -np.log2(chance).sum() / 8
    size = len(round_trip(values))
    assert size < 1.02 * ideal + 2 * sum(shape)
    counts = np.unique(values, return_counts=True)[1]
    assert scale > 1 or size < 0.95 * -(counts * np.log2(counts / values.size)).sum() / 8
    assert bulk.estimate(values) == pytest.approx(size, rel=0.015, abs=30)


@pytest.mark.parametrize("shape", [(1, 200_000), (3000, 1), (50, 60), (800, 800)])
@pytest.mark.parametrize("density", [0.01, 0.5])
def test_classes_that_do_not_pay_cost_almost_nothing(shape, density):
    values = (np.random.default_rng(0).random(shape) < density).astype(np.int32)
    shares = np.array([values.mean(), 1 - values.mean()])
    size = len(round_trip(values))
    assert size < -1.002 * values.size * (shares @ np.log2(shares)) / 8 + 25
    assert bulk.estimate(values) == pytest.approx(size, rel=0.01, abs=2)


@pytest.mark.parametrize(("scale", "saving"), [(0.4, 0.1), (3, 0.15)])
def test_smooth_filters_are_predicted_even_when_coarse(scale, saving):
    values = filters(64, 64, scale=scale)
    assert len(round_trip(values)) < (1 - saving) * len(bulk.encode(values.reshape(64, -1)))


def test_a_large_matrix_gives_up_a_few_bytes_for_fewer_groups(monkeypatch):
    values = whole(noise(750, 750) * np.exp(noise(750, 1) + noise(1, 750)) ** 0.5 + noise(750) / 2)

    def size_and_groups():
        plan = bulk.choose(values)
        return len(round_trip(values)), len(bulk._groups(plan.rows, plan.columns, values.size))

    size, groups = size_and_groups()
    monkeypatch.setattr("bcdl.codec.bulk_plan._TIME_SHARE", 0)
    least, many = size_and_groups()
    assert size < 1.02 * least
    assert groups < many / 2


def test_which_layers_get_the_context_model():
    def modelled(*arrays):
        layers = {n: Weights.of(values, np.zeros(0)) for n, values in enumerate(arrays)}
        return numbers._planned(layers, {n: Grid.of_tensor(w.shape) for n, w in layers.items()})[1]

    small, large = whole(noise(30, 40)), np.ones((700, 700), np.int32)
    rough, smooth = whole(noise(32, 32, 3, 3)), filters(32, 32)
    assert modelled(small, rough, smooth, filters(32, 32, scale=0.3), filters(4, 4)) == {0, 1, 3, 4}
    assert modelled(small, large) == set()
    assert modelled(small, np.eye(700, dtype=np.int32)) == {0}


def refused(content, shape):
    """Any other error is raised, and so is a panic in Rust, which is no `Exception`."""
    try:
        values = bulk.decode(content, shape)
    except BcdlError:
        return True
    assert values.shape == shape
    assert np.abs(values).max() <= 32767
    return False


@pytest.mark.parametrize("name", PINNED)
def test_damage_is_refused_or_gives_weights_within_the_limit(name, either_coder):
    values = PINNED[name][0]
    content = bulk.encode(values)
    for length in (0, 1, len(content) // 2, len(content) - 1):
        assert refused(content[:length], values.shape)
    for longer in (content + b"\0", content + b"\1", bytes(4) + content, b"\1" * 4 + content):
        assert refused(longer, values.shape)
    # Low bits and padding are not redundant, so some changes give other valid arrays.
    assert sum(refused(case, values.shape) for case in fuzz.corruptions(content, 100)) > 30


def test_random_bytes_are_refused(either_coder):
    rng = Random(0)
    for shape in [(1, 1), (3, 200), (40, 40), (4, 4, 3, 3)] * 100:
        assert refused(rng.randbytes(rng.choice([4, 8, 9, 60])), shape)
        assert refused(bytes(rng.randrange(6)), shape)


def test_a_few_bytes_cannot_ask_for_a_huge_array():
    stream = bulk.encode(np.zeros((10, 10), np.int32))
    tracemalloc.start()
    with pytest.raises(BcdlError, match="end early"):
        bulk.decode(stream, (1 << 14, 1 << 14))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6


def test_too_many_blocks_are_refused():
    writer = Writer()
    writer.number(2, 0)
    for _ in range(4):
        writer.run(np.arange(1, 101))
    with pytest.raises(BcdlError, match="blocks: 10,000 is past"):
        bulk.decode(writer.finish(), (100, 100))


def test_a_prediction_past_the_limit_is_refused():
    writer = Writer()
    writer.number(2, 1)
    writer.run(np.array([127]))  # twice the first tap
    residuals = np.int32([[20000, 0]])
    bulk._write_matrix(writer, residuals, bulk.choose(residuals))
    with pytest.raises(BcdlError, match="a weight: 40,000 is past"):
        bulk.decode(writer.finish(), (1, 1, 2))


def test_version_1_with_two_planes():
    """The bytes are those that version 1's encoder wrote."""
    stream, words = (
        bytes.fromhex("0080837bb1e4af81cf2cfc1fff887ea9d02c1e21a1042443932e149632"),
        [12383, 8192, 490, 12883],
    )
    coder = LaneDecoder(stream, np.uint16([*words, 7]))
    assert coder.in_bulk(np.empty(6)).tolist() == [0, 1, -1, 128, -32767, 32767]
    assert coder.taken == len(words)


def test_a_damaged_file_of_version_1_is_refused_or_predicts():
    content = (TESTS / "fixtures/v1/bulk.bcdl").read_bytes()
    cases = [content, *fuzz.corruptions(content, 60)]
    assert {fuzz.opens(fuzz.repaired(case)) for case in cases} == {False, True}

"""What is encoded is decoded, exactly."""

import subprocess
import sys
from dataclasses import fields, is_dataclass, replace
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from programs import BY_HAND, NAMES, Builder, inputs_for, random_program, residual

from bcdl import CompressedModel
from bcdl.codec.coder import SIGMOID, Decoder, Encoder
from bcdl.codec.file import decode, encode
from bcdl.codec.state import Entry, Rounded, State
from bcdl.graph import ops
from bcdl.graph.interpreter import predict
from bcdl.graph.program import Signature
from bcdl.graph.steps import MAX_CODE, code_of, step_of
from bcdl.graph.weights import Weights

quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)
magnitudes = st.integers(-32767, 32767) | st.sampled_from([0, 1, -1, 127, -128, 128, -32767, 32767])


def plain(value):
    """Nested lists that are equal only if every number and array type is."""
    if is_dataclass(value):
        return [type(value), *(plain(getattr(value, field.name)) for field in fields(value))]
    if isinstance(value, np.ndarray):
        return [value.dtype, value.shape, value.tobytes()]
    return [plain(item) for item in value] if isinstance(value, tuple) else value


def assert_round_trip(program):
    content = encode(program).content
    assert plain(decode(content).model) == plain(program)
    return content


def one_layer(values, **changes):
    b = Builder(Signature(values.shape[1:]))
    b.add(ops.Dense(replace(b.weights((len(values), 1)), values=values, **changes)), 0)
    return b.program()


@pytest.mark.parametrize("build", BY_HAND)
def test_programs_built_by_hand(build):
    assert_round_trip(build())


@quick
@given(st.integers(0, 2**32))
def test_random_graphs(seed):
    assert_round_trip(random_program(seed))


@quick
@given(arrays(np.int32, array_shapes(min_dims=2, max_dims=2, max_side=12), elements=magnitudes))
def test_any_weights(values):
    assert_round_trip(one_layer(values))


@quick
@given(
    arrays(np.int32, 4, elements=st.integers(-MAX_CODE, MAX_CODE)),
    arrays(np.float32, 3, elements=st.integers(-(2**20), 2**20)),
)
def test_any_steps_and_biases(codes, multiples):
    *step, bias_step = step_of(codes)
    changes = {"step": np.array(step), "bias": multiples * bias_step, "bias_step": float(bias_step)}
    assert_round_trip(one_layer(np.ones((3, 2), np.int32), **changes))


@pytest.mark.parametrize("shape", [(5, 96), (5, 24, 2, 2)])
@pytest.mark.parametrize(
    "parts",
    [[(1, 96)], [(5, 3)], [(1, 3)], [(5, 1), (1, 96)]],
    ids=["each column", "blocks of 32", "32 columns", "rows times columns"],
)
def test_steps_along_the_columns(shape, parts):
    rng = np.random.default_rng(0)
    step = step_of(sum(rng.integers(-60, 20, part) for part in parts))
    weights = Weights(rng.integers(-9, 9, shape, np.int32), step, np.float32(range(5)), 1.0)
    entries = Entry(("weight",), "float32", shape), Entry(("bias",), "float32", (5,))
    state = State({"weight": Rounded(*entries, False, weights)}, {})
    read = decode(encode(state).content).model.layers["weight"]
    assert plain(read) == plain(state.layers["weight"])
    steps = step[np.arange(5)[:, None] % len(step), np.arange(96) * step.shape[1] // 96]
    np.testing.assert_array_equal(
        read.weights.real, np.float32(weights.values * steps.reshape(shape))
    )


def test_every_step_has_its_own_code():
    codes = np.arange(-MAX_CODE, MAX_CODE + 1)
    assert step_of(codes).tolist() == [(8 + c % 8) * 2.0 ** (c // 8 - 3) for c in codes.tolist()]
    assert code_of(step_of(codes)).tolist() == codes.tolist()


def test_extreme_constants():
    b = Builder(Signature((4,)))
    info = np.finfo(np.float32)
    extremes = np.float32([info.max, info.min, info.smallest_subnormal, -0.0])
    b.add(ops.Activation("clip", (-np.inf, np.inf)), b.add(ops.Affine(extremes, -extremes), 0))
    assert_round_trip(b.program())


@quick
@given(st.lists(st.text(st.characters()) | st.sampled_from([*NAMES, "\0", "\udcff"]), min_size=1))
def test_class_names_in_any_script(names):
    b = Builder(Signature((len(names),)), names=tuple(names))
    b.relu(0)
    assert CompressedModel(encode(b.program()).content).class_names == tuple(names)


@pytest.mark.parametrize("spread", [0.0, 0.3, 20.0, 8000.0])
def test_a_big_layer_is_coded_in_bulk_near_its_entropy(spread):
    values = np.random.default_rng(0).normal(0, spread, (701, 643)).round().clip(-32767, 32767)
    content = assert_round_trip(one_layer(values.astype(np.int32)))
    counts = np.unique(values, return_counts=True)[1]
    entropy = -(counts * np.log2(counts / values.size)).sum() / 8
    assert entropy < len(content) < 1.01 * entropy + 2000


def test_bulk_and_modelled_layers_in_one_file():
    b = Builder(Signature((700,)))
    b.dense(b.dense(b.dense(b.dense(0, 600), 2), 650), 640, largest=32767, row_steps=True)
    assert_round_trip(b.program())


@quick
@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(-(2**40), 2**40))))
def test_the_coder_reads_exactly_the_bytes_it_wrote(numbers):
    encoder = Encoder()
    for name, number in numbers:
        encoder.integer(name, number)
    decoder = Decoder(encoder.finish())
    assert [(name, decoder.integer(name)) for name, _ in numbers] == numbers
    decoder.finish()


def test_the_probability_table_does_not_depend_on_libm():
    reach = len(SIGMOID) // 2
    exact = [65536 / (1 + (Decimal(reach - i - 0.5) / 64).exp()) for i in range(2 * reach)]
    assert max(abs(p - real) for p, real in zip(SIGMOID, exact, strict=True)) < 0.5 - 1e-6
    assert 0 < min(SIGMOID) < max(SIGMOID) < 65536


def test_a_file_loads_and_predicts_without_torch(tmp_path):
    program = residual()
    x = inputs_for(program, 3)
    np.save(tmp_path / "x.npy", x)
    CompressedModel(encode(program).content).save(tmp_path / "net.bcdl")
    script = """
import sys
sys.modules["torch"] = None
import bcdl, numpy
numpy.save("logits.npy", bcdl.load("net.bcdl").predict(numpy.load("x.npy")))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), predict(program, x), atol=1e-5)

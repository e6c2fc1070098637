"""A damaged or oversized file raises FormatError, before it can cost much."""

import runpy
import tracemalloc
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from programs import ACTIVATIONS, Builder, inputs_for, random_program

import bcdl
from bcdl.codec import file, numbers
from bcdl.codec.coder import Encoder
from bcdl.codec.state import Entry, Rounded, State
from bcdl.graph import limits, ops
from bcdl.graph.interpreter import predict
from bcdl.graph.program import Node, Program, Signature
from bcdl.graph.weights import Weights

fuzz = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts/fuzz.py")))


def tiny():
    b = Builder(Signature((6, 5), "grey", pixels=True), names=("a", "é"))
    x = b.add(ops.Pool("max", (2, 2), (2, 2)), b.relu(b.conv(0, 2, (2, 2))))
    b.dense(b.add(ops.Take(b.mask(8, 5)), b.flatten(x)), 2)
    return b.program()


@pytest.fixture(params=["modelled", "bulk"])
def content(request, monkeypatch):
    if request.param == "bulk":
        monkeypatch.setattr(numbers, "_modelled", lambda *_: set())
    return file.encode(tiny()).content


@contextmanager
def allocating_at_most(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] <= limit
    finally:
        tracemalloc.stop()


def test_every_truncation_and_corruption_is_noticed(content):
    assert fuzz.opens(content)
    assert not any(map(fuzz.opens, fuzz.truncations(content)))
    assert not any(map(fuzz.opens, fuzz.corruptions(content, 10_000)))


def test_with_the_checksum_repaired_it_is_refused_or_predicts(content):
    cases = [*fuzz.truncations(content), *fuzz.corruptions(content, 500)]
    assert {fuzz.opens(fuzz.repaired(case)) for case in cases} == {False, True}


def test_appended_bytes_are_refused(content):
    with pytest.raises(bcdl.FormatError, match="damaged"):
        file.decode(fuzz.repaired(content[:-4] + bytes(5)))


def test_a_newer_version_says_to_upgrade(tmp_path):
    content = bytearray(file.encode(tiny()).content)
    content[2] = file.VERSION + 1
    (tmp_path / "new.bcdl").write_bytes(fuzz.repaired(content))
    with pytest.raises(bcdl.FormatError, match=r"new\.bcdl.*version 4.*Upgrade"):
        bcdl.load(tmp_path / "new.bcdl")


@pytest.mark.parametrize("other", [b"", b"PK\x03\x04" + bytes(40), b"\x80\x04 a pickle."])
def test_another_kind_of_file_is_named_as_such(other):
    with pytest.raises(bcdl.FormatError, match=r"not a \.bcdl file"):
        file.decode(other)


def test_an_overlong_file_is_not_read(tmp_path):
    with (tmp_path / "long.bcdl").open("wb") as sparse:
        sparse.truncate(limits.MAX_FILE_BYTES + 1)
    with allocating_at_most(10**6), pytest.raises(bcdl.FormatError, match="limit"):
        bcdl.load(tmp_path / "long.bcdl")


def chain(shape, *steps, **signature):
    nodes = tuple(Node(op, (index,)) for index, op in enumerate(steps))
    program = Program(Signature(shape, **signature), nodes, ())
    return Program(program.signature, nodes, program.shapes[-1])


def zeros(*shape):
    """Weights that take no memory."""
    one = np.ones(1, np.float32)
    return Weights(np.broadcast_to(np.int32(0), shape), one, np.zeros(shape[0], np.float32), 1)


def forged(write, weights_only=False):
    """A file with a valid checksum, whose stream holds whatever `write` codes."""
    coder = Encoder()
    coder.flag("weights only", weights_only)
    write(coder)
    return fuzz.repaired(file.MAGIC + bytes([file.VERSION]) + coder.finish() + bytes(9))


RELU, WIDE = ops.Activation("relu"), 1 << 20
PAST_A_LIMIT = {
    "ops": chain((1,), *[RELU] * (limits.MAX_OPS + 1)),
    "axes": chain((1,) * 9, RELU),
    "a size": chain((WIDE + 1,), RELU),
    "channels": chain((2, 1024, 1024), ops.Reshape((2 * WIDE,)), RELU),
    "height or width": chain((1, 2048, 1024, 1), RELU),
    "stride": chain((1, 1, 1), ops.Conv(zeros(1, 1, 1, 1), stride=(1, WIDE + 1))),
    "table entries": chain((1, 1, 1), *[ops.AdaptivePool("max", (1, WIDE))] * 2),
    "weights": chain((1 << 14,), *[ops.Dense(zeros(1 << 14, 1 << 14))] * 5),
    "working memory": chain((1, 1, 1), ops.Conv(zeros(1, 1, 1, 1), padding=((9000, 9000),) * 2)),
    "floats moved": chain((1, 4000, 4000), ops.Pool("max", (2000, 2000), (1, 1))),
    "multiply-adds": chain((4096, 64, 64), *[ops.Conv(zeros(4096, 4096, 1, 1))] * 9),
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_a_program_past_a_limit_is_refused_before_allocating(limit, monkeypatch):
    with pytest.raises(bcdl.BcdlError, match="past the format's limit"):
        file.encode(PAST_A_LIMIT[limit])
    with monkeypatch.context() as unchecked:
        unchecked.setattr(file.table, "within", lambda what, count, limit: count)
        unchecked.setattr(limits, "check", lambda program: None)
        content = forged(lambda coder: file.table.code(coder, PAST_A_LIMIT[limit]))
    with allocating_at_most(10**6), pytest.raises(bcdl.FormatError, match=f"{limit}: .* is past"):
        file.decode(content)


def test_masks_stop_being_read_at_the_limit_on_entries(monkeypatch):
    content = file.encode(chain((100,), *[ops.Take(np.ones(100, bool))] * 9)).content
    monkeypatch.setattr(limits, "MAX_ENTRIES", 250)
    with pytest.raises(bcdl.FormatError, match="table entries: 303 is past"):
        file.decode(content)


@pytest.mark.parametrize(
    ("module", "constant", "message"),
    [(limits, "MAX_NAME_BYTES", "names"), (numbers, "MAX_MODELLED_WEIGHTS", "context-coded")],
)
def test_limits_on_what_is_slow_to_decode(module, constant, message, monkeypatch):
    content = file.encode(tiny()).content
    monkeypatch.setattr(module, constant, 2)
    with pytest.raises(bcdl.FormatError, match=f"{message}.* is past"):
        file.decode(content)


def test_a_weight_past_the_limit_is_refused(content, monkeypatch):
    monkeypatch.setattr("bcdl.codec.contexts.MAX_MAGNITUDE", 3)
    monkeypatch.setattr("bcdl.codec.bulk.MAX_MAGNITUDE", 3)
    with pytest.raises(bcdl.FormatError, match=r"a weight: .* is past"):
        file.decode(content)


def test_a_huge_layer_without_its_bytes_allocates_nothing():
    program = chain((WIDE,), ops.Dense(zeros(256, WIDE)))

    def write(coder):
        file.table.code(coder, program)
        file.description.code_program(coder, program)
        weights = program.layers[0].weights
        usual, _ = numbers._code_steps(coder, weights, False)
        numbers._code_bias(coder, 0, weights, usual, False)
        coder.flag("modelled", False)
        coder.in_bulk(np.zeros((1, 1), np.int32))

    content = forged(write)
    with allocating_at_most(10**6), pytest.raises(bcdl.FormatError, match="bytes end early"):
        file.decode(content)


@pytest.mark.parametrize("alike", [False, True])
@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        (3, "do not divide"),
        (1 << 17, "do not divide"),
        (1 << 39, "do not divide"),
        (1 << 12, "early"),
    ],
)
def test_forged_counts_of_blocks_allocate_nothing(blocks, message, alike):
    shape = (1 << 12, 1 << 16)
    layer = Rounded(Entry(("weight",), "float32", shape), None, False, numbers.blank(shape, 0))
    row_steps = replace(layer.weights, step=np.ones(shape[0], np.float32))

    def write(coder):
        file.tensors.code(coder, State({"weight": layer}, {}))
        numbers._code_steps(coder, row_steps, True)
        coder.natural("blocks", blocks - 1)
        coder.flag("alike rows", alike)
        coder.in_bulk(np.zeros((1, 1 << 12), np.int32))  # which is valid if the rows are alike
        coder.natural("levels", 0)
        coder.flag("shifted", False)
        coder.flag("modelled", False)
        coder.in_bulk(np.zeros((1, 1), np.int32))

    content = forged(write, weights_only=True)
    with allocating_at_most(10**6), pytest.raises(bcdl.FormatError, match=message):
        file.decode(content)


def test_a_clip_with_no_range_is_refused():
    content = file.encode(chain((2,), ops.Activation("clip", (1.0, 0.0)))).content
    with pytest.raises(bcdl.FormatError, match="range is empty"):
        file.decode(content)


def test_a_file_that_could_not_be_read_is_not_written():
    with pytest.raises(bcdl.BcdlError, match="does not fit shape"):
        file.encode(chain((5,), RELU, layout="grey"))


@pytest.mark.parametrize(
    "op",
    [
        *ACTIVATIONS,
        ops.Softmax(log=False),
        ops.Conv(zeros(9, 4, 3, 3), padding=((1, 1), (1, 1))),
        ops.Pool("average", (3, 3), (1, 2), (1, 1)),
        ops.AdaptivePool("max", (150, 3)),
    ],
    ids=lambda op: getattr(op, "kind", type(op).__name__),
)
def test_working_memory_bounds_what_the_interpreter_takes(op):
    program = chain((4, 100, 100), op)
    x = inputs_for(program, 1)
    with allocating_at_most(4 * limits.working_floats(program) + 50_000):
        predict(program, x)


def test_a_batch_runs_in_pieces_with_the_same_result(monkeypatch):
    program = random_program(0)
    x = inputs_for(program, 5)
    whole = predict(program, x)
    monkeypatch.setattr("bcdl.graph.interpreter._CHUNK_FLOATS", 1)
    np.testing.assert_allclose(predict(program, x), whole, atol=1e-5)

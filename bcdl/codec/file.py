"""The `.bcdl` file: magic, version, the coded stream, the bulk words, a checksum."""

import zlib
from typing import NamedTuple

import numpy as np

from bcdl.codec import bulk, table
from bcdl.codec.coder import Coder, Decoder, Encoder
from bcdl.codec.contexts import Grid, code_matrix
from bcdl.errors import FormatError, require
from bcdl.graph import limits
from bcdl.graph.limits import within
from bcdl.graph.ops import Conv
from bcdl.graph.program import Program
from bcdl.graph.steps import MAX_CODE, code_of, step_of
from bcdl.graph.weights import Array, QuantisedWeights, Weights

MAGIC = b"\xbc\xd1"
VERSION = 1
MAX_MODELLED_WEIGHTS = 1 << 19
# The context model codes about 300,000 decisions a second. Past this many, layers go in bulk.
_DECISION_BUDGET = 400_000
_USUAL_STEP_CODE = -32


class Encoded(NamedTuple):
    content: bytes
    layer_bytes: list[int]  # each layer's share of it


def encode(program: Program) -> Encoded:
    limits.check(program)
    coder = Encoder()
    table.write(coder, program)
    modelled = _modelled(program)
    sections, layer_bytes = [], []
    for index, layer in program.layers.items():
        start, values = len(coder.written), layer.weights.values
        within("a weight", int(np.abs(values).max()), limits.MAX_MAGNITUDE)
        _code_scales(coder, index, layer.weights)
        if coder.flag("modelled", index in modelled):
            _code_values(coder, program, index)
            sections.append(b"")
        else:
            sections.append(np.concatenate(bulk.write(coder, values)).astype("<u2").tobytes())
        layer_bytes.append(len(coder.written) - start + len(sections[-1]))
    words = b"".join(sections)
    length = b"\x01" + (len(words) // 2).to_bytes(4, "little") if words else b"\x00"
    body = MAGIC + bytes([VERSION]) + length + words + coder.finish()
    within("bytes", len(body) + 4, limits.MAX_FILE_BYTES)
    return Encoded(body + zlib.crc32(body).to_bytes(4, "little"), layer_bytes)


def decode(content: bytes) -> Program:
    if not content.startswith(MAGIC) or len(content) < 9:
        raise FormatError("It is not a .bcdl file, or only the start of one.")
    if content[2] > VERSION:
        raise FormatError(
            f"It has format version {content[2]}, and this bcdl reads up to version {VERSION}. "
            "Upgrade bcdl."
        )
    try:
        body, checksum = content[:-4], int.from_bytes(content[-4:], "little")
        require(zlib.crc32(body) == checksum, "its checksum does not match")
        require(content[2] == VERSION and content[3] <= 1, "its header is invalid")
        return _decode(body)
    except ValueError as error:
        raise FormatError(f"It is damaged: {error}. Copy it again from its source.") from error


def _decode(body: bytes) -> Program:
    start, count = (8, int.from_bytes(body[4:8], "little")) if body[3] else (4, 0)
    require(start + 2 * count < len(body), "the words end early")
    words = np.frombuffer(body, "<u2", count, start)
    coder = Decoder(body[start + 2 * count :])
    program = table.read(coder)
    limits.check(program)
    weights, modelled = {}, 0
    for index, layer in program.layers.items():
        empty = layer.weights.values
        step, bias, bias_step = _code_scales(coder, index, layer.weights)
        if coder.flag("modelled"):
            modelled = within("context-coded weights", modelled + empty.size, MAX_MODELLED_WEIGHTS)
            values = _code_values(coder, program, index)
        else:
            values, words = bulk.read(coder, words, empty.size)
        weights[index] = QuantisedWeights(values.reshape(empty.shape), step, bias, bias_step)
    coder.finish()
    require(not len(words), "words are left over")
    return program.with_weights(weights)


def _modelled(program: Program) -> set[int]:
    """The layers that get the context model: the cheapest first, while the budget lasts."""
    decisions = {}
    for index, layer in program.layers.items():
        values = layer.weights.values
        decisions[index] = values.size
        if values.size <= _DECISION_BUDGET:
            decisions[index] += 2 * int(np.frexp(values)[1].sum())  # two for each bit of length
    order = sorted(decisions, key=decisions.__getitem__)
    spent = np.cumsum([decisions[index] for index in order])
    return {index for index, total in zip(order, spent, strict=True) if total <= _DECISION_BUDGET}


def _code_values(coder: Coder, program: Program, index: int) -> Array:
    layer = program.layers[index]
    values = layer.weights.values
    if isinstance(layer, Conv):
        grid = Grid.whole(values.shape[1:])
    else:
        grid = Grid.behind(program.nodes, program.shapes, program.nodes[index].inputs[0])
    return code_matrix(coder, index, values.reshape(len(values), -1), grid)


def _code_scales(coder: Coder, key: int, weights: Weights) -> tuple[Array, Array, float]:
    """A layer's steps, biases and bias step, in either direction."""
    rows = len(weights.bias)
    count = rows if coder.flag("row steps", len(weights.step) > 1) else 1
    given = np.broadcast_to(code_of(weights.step), count).tolist()
    usual = _USUAL_STEP_CODE + coder.integer("step", sorted(given)[count // 2] - _USUAL_STEP_CODE)
    codes = [usual]
    if count > 1:
        codes = [usual + coder.integer("row step", code - usual) for code in given]
    bias_code = usual + coder.integer("bias step", int(code_of(weights.bias_step)) - usual)
    within("a step's code", max(map(abs, [*codes, bias_code])), MAX_CODE)
    bias_step = step_of(bias_code)
    multiples = np.rint(weights.bias / bias_step).astype(np.int64).tolist()
    multiples = [coder.integer(("bias", key), multiple) for multiple in multiples]
    return step_of(codes), np.array(multiples, np.float32) * bias_step, float(bias_step)

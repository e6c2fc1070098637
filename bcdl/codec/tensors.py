"""A weights-only file in the coded stream: each tensor's names, type and shape, and the bytes of
those that are kept exactly."""

import zlib
from math import prod

import numpy as np

from bcdl.codec.coder import Coder, Decoder, Encoder
from bcdl.codec.description import code_task
from bcdl.codec.numbers import blank
from bcdl.codec.state import DTYPES, FLOATS, Entry, Rounded, State
from bcdl.codec.text import Names
from bcdl.errors import BcdlError, require
from bcdl.graph import limits
from bcdl.graph.limits import within

MAX_TENSORS = 1 << 16
MAX_EXACT_BYTES = 1 << 30
MAX_ROWS = 1 << 24  # in all: each may have a step and a bias to decode
_BLANK = Entry(("",), FLOATS[0], ())


def write(coder: Encoder, state: State) -> None:
    check(state)
    name = Names(coder)
    code_task(coder, name, state.task)
    coder.natural("tensors", len(state.layers))
    for weight, bias, transposed, _ in state.layers.values():
        _entry(coder, name, weight)
        coder.flag("transposed", transposed)
        if coder.flag("bias", bias is not None):
            _entry(coder, name, bias or _BLANK)
    coder.natural("tensors", len(state.exact))
    for entry in state.exact:
        _entry(coder, name, entry)
    planes = [
        np.frombuffer(b"".join(state.exact[e] for e in alike), np.uint8).reshape(-1, size).T
        for size, alike in _by_size(list(state.exact)).items()
    ]
    if planes:
        coder.block(zlib.compress(b"".join(plane.tobytes() for plane in planes), 9))


def read(coder: Decoder) -> State:
    """The state, with rounded weights that have their shapes but take no memory yet."""
    name, layers = Names(coder), []
    task = code_task(coder, name, None)
    for _ in range(within("tensors", coder.natural("tensors"), MAX_TENSORS)):
        weight, transposed = _entry(coder, name), coder.flag("transposed")
        bias = _entry(coder, name) if coder.flag("bias") else None
        require(len(weight.shape) > 1 and weight.nbytes, "a rounded tensor is no matrix")
        shape = (*weight.shape[1::-1], *weight.shape[2:]) if transposed else weight.shape
        require(bias is None or bias.shape == shape[:1], "a bias does not fit its weight")
        require({weight.dtype, (bias or weight).dtype} <= {*FLOATS}, "integers are rounded")
        layers.append(Rounded(weight, bias, transposed, blank(shape, shape[0] if bias else 0)))
    count = within("tensors", coder.natural("tensors"), MAX_TENSORS)
    exact = [_entry(coder, name) for _ in range(count)]
    state = State(
        {layer.weight.names[0]: layer for layer in layers}, dict.fromkeys(exact, b""), task
    )
    require(len(state.layers) + len(state.exact) == len(layers) + count, "a name stands twice")
    check(state)
    return State(
        state.layers, state.exact | (_inflated(coder.block(), exact) if exact else {}), task
    )


def check(state: State) -> None:
    """Looks at names and shapes alone."""
    names = [name for entry in state.entries for name in entry.names]
    within("tensors", len(names), MAX_TENSORS)
    require(len(set(names)) == len(names), "a name stands twice")
    shapes = [layer.weights.values.shape for layer in state.layers.values()]
    within("weights", sum(map(prod, shapes)), limits.MAX_WEIGHTS)
    within("rows", sum(shape[0] for shape in shapes), MAX_ROWS)
    within("bytes kept exactly", sum(entry.nbytes for entry in state.exact), MAX_EXACT_BYTES)


def _entry(coder: Coder, name: Names, entry: Entry = _BLANK) -> Entry:
    count = within("tensors", coder.natural("ties", len(entry.names) - 1) + 1, MAX_TENSORS)
    names = tuple(map(name, entry.names if coder.writes else [""] * count))
    dtype = coder.natural("dtype", list(DTYPES).index(entry.dtype))
    require(dtype < len(DTYPES), "an unknown type of number")
    rank = within("axes", coder.natural("axes", len(entry.shape)), limits.MAX_RANK)
    shape = tuple(coder.natural("length", size) for size in entry.shape or [0] * rank)
    within("numbers in a tensor", prod(max(size, 1) for size in shape), limits.MAX_WEIGHTS)
    return Entry(names, list(DTYPES)[dtype], shape)


def _by_size(entries: list[Entry]) -> dict[int, list[Entry]]:
    """Numbers of one size are stored as planes, all first bytes first, which deflate far better."""
    sizes = sorted({DTYPES[entry.dtype] for entry in entries})
    return {size: [entry for entry in entries if DTYPES[entry.dtype] == size] for size in sizes}


def _inflated(block: memoryview | bytes, entries: list[Entry]) -> dict[Entry, bytes]:
    total, inflater = sum(entry.nbytes for entry in entries), zlib.decompressobj()
    try:
        rest = np.frombuffer(inflater.decompress(block, total + 1), np.uint8)
    except zlib.error as error:
        raise BcdlError("the exact tensors cannot be unpacked") from error
    whole = len(rest) == total and inflater.eof and not inflater.unused_data
    require(whole, "the exact tensors have another length than their shapes")
    exact: dict[Entry, bytes] = {}
    for size, alike in _by_size(entries).items():
        ends = np.cumsum([entry.nbytes for entry in alike])
        numbers, rest = rest[: ends[-1]].reshape(size, -1).T.ravel(), rest[ends[-1] :]
        exact |= {
            e: part.tobytes() for e, part in zip(alike, np.split(numbers, ends), strict=False)
        }
    return exact

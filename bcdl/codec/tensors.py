"""A weights-only file in the coded stream: each tensor's names, type and shape, and the bytes of
those that are kept exactly."""

import zlib
from collections.abc import Collection
from math import prod

import numpy as np

from bcdl.codec import attachments
from bcdl.codec.coder import Coder
from bcdl.codec.description import code_task
from bcdl.codec.numbers import blank
from bcdl.codec.state import DTYPES, FLOATS, Entry, Rounded, State
from bcdl.codec.text import Names
from bcdl.errors import require
from bcdl.graph import limits
from bcdl.graph.limits import within

MAX_TENSORS = 1 << 16
MAX_EXACT_BYTES = 1 << 30
MAX_ROWS = 1 << 24  # in all: each may have a step and a bias to decode
_NO_ENTRY = Entry(("",), FLOATS[0], ())
_NO_LAYER = Rounded(_NO_ENTRY, None, False, blank((1, 1), 0))


def code(coder: Coder, state: State) -> State:
    """A reader passes an empty state, and gets layers that have shapes but take no memory yet."""
    name = Names(coder)
    task = code_task(coder, name, state.task)
    count = within("tensors", coder.natural("tensors", len(state.layers)), MAX_TENSORS)
    layers = [_layer(coder, name, layer) for layer in state.layers.values() or [_NO_LAYER] * count]
    count = within("tensors", coder.natural("tensors", len(state.exact)), MAX_TENSORS)
    exact = [_entry(coder, name, entry) for entry in state.exact or [_NO_ENTRY] * count]
    check(layers, exact)
    attached = attachments.code(coder, name, state.attachments) if coder.version >= 3 else {}
    if coder.writes:
        if exact:
            coder.block(_deflated(state.exact))
        return state
    contents = _inflated(coder.block(), exact) if exact else {}
    return State({layer.weight.names[0]: layer for layer in layers}, contents, task, attached)


def check(layers: Collection[Rounded], exact: Collection[Entry]) -> None:
    """Looks at names and shapes alone."""
    entries = [*exact, *(entry for layer in layers for entry in layer.entries)]
    names = [name for entry in entries for name in entry.names]
    within("tensors", len(names), MAX_TENSORS)
    require(len(set(names)) == len(names), "a name stands twice")
    within("weights", sum(prod(layer.weight.shape) for layer in layers), limits.MAX_STATE_WEIGHTS)
    for layer in layers:
        within("numbers in a tensor", layer.weights.size, limits.MAX_WEIGHTS)
    within("rows", sum(layer.weights.shape[0] for layer in layers), MAX_ROWS)
    within("bytes kept exactly", sum(entry.nbytes for entry in exact), MAX_EXACT_BYTES)


def _layer(coder: Coder, name: Names, layer: Rounded) -> Rounded:
    weight = _entry(coder, name, layer.weight)
    transposed, biased = coder.flag("transposed", layer.transposed), bool(layer.bias)
    bias = _entry(coder, name, layer.bias or _NO_ENTRY) if coder.flag("bias", biased) else None
    require(len(weight.shape) > 1 and weight.nbytes, "a rounded tensor is no matrix")
    shape = (*weight.shape[1::-1], *weight.shape[2:]) if transposed else weight.shape
    require(bias is None or bias.shape == shape[:1], "a bias does not fit its weight")
    require({weight.dtype, (bias or weight).dtype} <= {*FLOATS}, "integers are rounded")
    return Rounded(weight, bias, transposed, blank(shape, shape[0] if bias else 0))


def _entry(coder: Coder, name: Names, entry: Entry) -> Entry:
    count = within("tensors", coder.natural("ties", len(entry.names) - 1) + 1, MAX_TENSORS)
    names = tuple(map(name, entry.names if coder.writes else [""] * count))
    dtype = coder.natural("dtype", list(DTYPES).index(entry.dtype))
    require(dtype < len(DTYPES), "an unknown type of number")
    rank = within("axes", coder.natural("axes", len(entry.shape)), limits.MAX_RANK)
    shape = tuple(coder.natural("length", size) for size in entry.shape or [0] * rank)
    within("numbers in a tensor", prod(max(size, 1) for size in shape), limits.MAX_WEIGHTS)
    return Entry(names, list(DTYPES)[dtype], shape)


def _by_size(entries: Collection[Entry]) -> dict[int, list[Entry]]:
    """Numbers of one size are stored as planes, all first bytes first, which deflate far better."""
    sizes = sorted({DTYPES[entry.dtype] for entry in entries})
    return {size: [entry for entry in entries if DTYPES[entry.dtype] == size] for size in sizes}


def _deflated(exact: dict[Entry, bytes]) -> bytes:
    planes = (
        np.frombuffer(b"".join(exact[entry] for entry in alike), np.uint8).reshape(-1, size).T
        for size, alike in _by_size(exact).items()
    )
    return zlib.compress(b"".join(plane.tobytes() for plane in planes), 9)


def _inflated(block: memoryview | bytes, entries: list[Entry]) -> dict[Entry, bytes]:
    total = sum(entry.nbytes for entry in entries)
    rest = np.frombuffer(attachments.inflated(block, total, "the block of exact tensors"), np.uint8)
    exact = dict.fromkeys(entries, b"")
    for size, alike in _by_size(entries).items():
        ends = np.cumsum([entry.nbytes for entry in alike])
        numbers, rest = rest[: ends[-1]].reshape(size, -1).T.ravel(), rest[ends[-1] :]
        exact.update(zip(alike, map(np.ndarray.tobytes, np.split(numbers, ends[:-1])), strict=True))
    return exact

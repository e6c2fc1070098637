"""A layer's steps, biases and weights. Small layers get the context model, and large ones go in
bulk."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, TypeVar

import numpy as np

from bcdl.codec import bulk
from bcdl.codec.coder import Coder
from bcdl.codec.contexts import code_matrix, code_tiles
from bcdl.codec.grids import Grid, Tiles
from bcdl.codec.shifts import MAX_SHIFT, shifts_of, unshifted
from bcdl.codec.state import State
from bcdl.errors import FormatError, require
from bcdl.graph.limits import MAX_MAGNITUDE, within
from bcdl.graph.ops import Shape
from bcdl.graph.program import Program
from bcdl.graph.steps import MAX_CODE, code_of, step_of
from bcdl.graph.weights import Array, Weights

MAX_MODELLED_WEIGHTS = 1 << 19
MAX_LEVELS = 1 << 8
# The context model codes about 300,000 decisions a second. Past this many, layers go in bulk.
_DECISION_BUDGET = 400_000
# It saves about 2% of its layers, which is not worth a second if they are this little of a file.
_LEAST_SHARE = 0.05
# Filters go in bulk if this share of them and this many are nonzero, and prediction saves 3%.
_DENSE, _MANY, _SMOOTH = 0.4, 2000, 0.97
_USUAL_STEP_CODE = -32
_LONG_VECTOR = 128  # from here, a bulk layer's biases and steps go in bulk too

Model = TypeVar("Model", Program, State)


def blank(shape: tuple[int, ...], biases: int) -> Weights:
    """What a reader knows of a layer before its numbers. It takes no memory."""
    zero = np.zeros(1, np.float32)
    return Weights(np.broadcast_to(np.int32(0), shape), zero, np.broadcast_to(zero, biases))


def damaged(error: ValueError) -> FormatError:
    return FormatError(f"It is damaged: {error}. Copy it again from its source.")


def code_layers(coder: Coder, model: Model) -> tuple[Model, list[int]]:
    """The model, and the bytes of each layer. A reader passes a model with blank weights. Those of
    a large state are decoded whenever they are read."""
    layers: dict[Any, Weights] = {key: layer.weights for key, layer in model.layers.items()}
    grids = {key: _grid(model, key) for key in layers}
    sides, small = _planned(layers, grids) if coder.writes else (dict.fromkeys(layers, 1), set())
    has_blocks = isinstance(model, State) and coder.version >= 3
    defers = isinstance(model, State) and model.is_large
    decoded, layer_bytes, modelled = {}, [], 0
    for key, weights in layers.items():
        start = coder.spent
        usual, codes = _code_steps(coder, weights, key not in small)
        across = _code_blocks(coder, weights, len(codes)) if has_blocks else None
        parts = 1 if across is None else across.shape[1]
        levels, signs = _code_levels(coder, weights, parts) if has_blocks else ((), 1)
        bias = _code_bias(coder, key, weights, usual, key not in small)
        tiles, values = code_tiles(coder, grids[key], sides[key]), weights.values
        if coder.writes:
            values = tiles.gathered(
                weights.indices(values) - len(levels) // 2 if levels else values
            )
        elif tiles.side > 1:
            values = blank((len(values), len(tiles.grid.positions)), 0).values
        shifts = _code_shifts(coder, values) if has_blocks else None
        if coder.writes:
            values = values if shifts is None else values >> shifts
            within("a weight", max(int(values.max()), -int(values.min())), MAX_MAGNITUDE)
        block = None
        if coder.flag("modelled", key in small):
            modelled = within("context-coded weights", modelled + values.size, MAX_MODELLED_WEIGHTS)
            values = code_matrix(coder, key, values.reshape(len(values), -1), tiles.grid)
        elif defers and not coder.writes:
            bulk.check_length(block := coder.block(), values.shape)
        else:
            values = coder.in_bulk(values)
        # Only now: a few bytes can ask for a step for each weight, but cannot hold the weights.
        codes = codes if across is None else codes[:, None] + across
        within("a step's code", int(np.abs(codes).max()), MAX_CODE)
        layer_bytes.append(coder.spent - start)
        if coder.writes:
            continue
        step = step_of(codes.reshape(len(codes), -1) if levels else codes)
        new = Weights(weights.values, step * signs, *bias, levels)
        restored = partial(_restored, tiles, weights.shape, levels, shifts)
        if block is None:
            decoded[key] = replace(new, values=restored(values))
        else:
            decoded[key] = new.deferred(partial(_decoded, block, values.shape, restored))
    return model.with_weights(decoded), layer_bytes


def _restored(
    tiles: Tiles, shape: Shape, levels: tuple[int, ...], shifts: Array | None, coded: Array
) -> Array:
    if shifts is not None:
        coded = coded.reshape(len(coded), -1) << shifts.ravel()
    if levels:
        places = coded + len(levels) // 2
        require(0 <= places.min() <= places.max() < len(levels), "a weight is past its levels")
        coded = np.array(levels, np.int32).take(places)
    return tiles.spread(coded, shape)


def _decoded(block: bytes | memoryview, shape: Shape, restored: Callable[[Array], Array]) -> Array:
    try:
        return restored(bulk.decode(block, shape))
    except ValueError as error:
        raise damaged(error) from error


def _grid(model: Program | State, key: Any) -> Grid:
    if isinstance(model, Program):
        return Grid.of_layer(model, key)
    return Grid.of_tensor(model.layers[key].weights.shape)


def _planned(
    layers: Mapping[Hashable, Weights], grids: Mapping[Hashable, Grid]
) -> tuple[dict[Hashable, int], set[Hashable]]:
    """The side of each layer's tiles, and the layers that get the context model."""
    sides, nonzeros, decisions = {}, {}, {}
    for key, weights in layers.items():
        tiles = grids[key].tiles_of(values := weights.values)
        values, sides[key] = tiles.gathered(values), tiles.side
        nonzeros[key] = int(np.count_nonzero(values))
        if values.size <= _DECISION_BUDGET and not _is_smooth(values := unshifted(values)):
            # Two more for each bit of length.
            decisions[key] = values.size + 2 * int(np.frexp(values)[1].sum())
    return sides, _modelled(nonzeros, decisions)


def _modelled(nonzeros: Mapping[Hashable, int], decisions: Mapping[Hashable, int]) -> set[Hashable]:
    """The cheapest first, while the budget lasts."""
    order = sorted(decisions, key=decisions.__getitem__)
    spent = np.cumsum([decisions[key] for key in order])
    chosen = {key for key, total in zip(order, spent, strict=True) if total <= _DECISION_BUDGET}
    share = sum(nonzeros[key] for key in chosen) / max(sum(nonzeros.values()), 1)
    return chosen if share >= _LEAST_SHARE or sum(nonzeros.values()) < _DECISION_BUDGET else set()


def _is_smooth(values: Array) -> bool:
    """Whether these are dense filters, which bulk coding predicts better than the context model."""
    if prod(values.shape[2:]) == 1 or np.count_nonzero(values) < max(_DENSE * values.size, _MANY):
        return False
    return bulk.estimate(values) < _SMOOTH * bulk.estimate(values.reshape(len(values), -1))


def _code_steps(coder: Coder, weights: Weights, in_bulk: bool) -> tuple[int, Array]:
    """The layer's usual code, and that of its one step or of each row's first."""
    count = weights.shape[0] if coder.flag("row steps", len(weights.step) > 1) else 1
    given = np.broadcast_to(code_of(abs(weights.step.reshape(len(weights.step), -1)[:, 0])), count)
    median = int(np.sort(given)[count // 2])
    usual = _USUAL_STEP_CODE + coder.integer("step", median - _USUAL_STEP_CODE)
    if count == 1:
        return usual, np.array([usual])
    return usual, usual + _code_vector(coder, "row step", given - np.int64(usual), in_bulk)


def _code_blocks(coder: Coder, weights: Weights, rows: int) -> Array | None:
    """How the code of each block of columns differs from its row's first, if a row has several."""
    given = code_of(abs(weights.step)).reshape(len(weights.step), -1)
    count = coder.natural("blocks", given.shape[1] - 1) + 1
    if count == 1:
        return None
    require(not prod(weights.shape[1:]) % count, "its blocks do not divide a row")
    offsets = given - given[:, :1]
    if coder.flag("alike rows", bool((offsets == offsets[0]).all())):
        offsets, rows = offsets[:1], 1
    return coder.in_bulk(np.broadcast_to(offsets, (rows, count)))


def _code_levels(coder: Coder, weights: Weights, parts: int) -> tuple[tuple[int, ...], Any]:
    """The values that its weights may have, if they are listed, and then the signs of its steps."""
    count = within("levels", coder.natural("levels", len(weights.levels)), MAX_LEVELS)
    if not count:
        return (), 1
    levels = tuple(coder.integer("level", level) for level in weights.levels or [0] * count)
    within("a weight", max(map(abs, levels)), MAX_MAGNITUDE)
    negative = weights.step.reshape(len(weights.step), -1) < 0
    negative = coder.in_bulk(np.broadcast_to(negative.astype(np.int32), (weights.shape[0], parts)))
    return levels, np.where(negative, np.float32(-1), np.float32(1))


def _code_shifts(coder: Coder, values: Array) -> Array | None:
    shifts = shifts_of(values) if coder.writes else None
    if not coder.flag("shifted", shifts is not None):
        return None
    shifts = coder.in_bulk((values[:1] if shifts is None else shifts).reshape(1, -1))
    require(0 <= shifts.min() <= shifts.max() <= MAX_SHIFT, "a column's shift is out of range")
    return shifts.reshape(1, *values.shape[1:])


def _code_bias(
    coder: Coder, key: Hashable, weights: Weights, usual: int, in_bulk: bool
) -> tuple[Array, float]:
    """The bias and its step."""
    if not len(weights.bias):
        return np.zeros(0, np.float32), 0.0
    code = usual + coder.integer("bias step", int(code_of(weights.bias_step)) - usual)
    within("a step's code", abs(code), MAX_CODE)
    step = step_of(code)
    multiples = np.rint(weights.bias / step).astype(np.int64)
    multiples = _code_vector(coder, ("bias", key), multiples, in_bulk)
    return multiples.astype(np.float32) * step, float(step)


def _code_vector(coder: Coder, name: Hashable, values: Array, in_bulk: bool) -> Array:
    fits = bool(in_bulk and np.abs(values).max() <= MAX_MAGNITUDE)
    if len(values) >= _LONG_VECTOR and coder.version > 1 and coder.flag("bulk vector", fits):
        return coder.in_bulk(values[None].astype(np.int32))[0].astype(np.int64)
    return np.array([coder.integer(name, value) for value in values.tolist()])

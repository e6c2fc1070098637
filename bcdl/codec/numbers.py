"""A layer's steps, biases and weights. Small layers get the context model, and large ones go in
bulk."""

from collections.abc import Hashable, Mapping
from math import prod

import numpy as np

from bcdl.codec import bulk
from bcdl.codec.coder import Coder
from bcdl.codec.contexts import code_matrix, code_tiles
from bcdl.codec.grids import Grid
from bcdl.codec.state import State
from bcdl.errors import require
from bcdl.graph.limits import MAX_MAGNITUDE, within
from bcdl.graph.program import Program
from bcdl.graph.steps import MAX_CODE, code_of, step_of
from bcdl.graph.weights import Array, Weights

MAX_MODELLED_WEIGHTS = 1 << 19
# The context model codes about 300,000 decisions a second. Past this many, layers go in bulk.
_DECISION_BUDGET = 400_000
# It saves about 2% of its layers, which is not worth a second if they are this little of a file.
_LEAST_SHARE = 0.05
# Filters go in bulk if this share of them and this many are nonzero, and prediction saves 3%.
_DENSE, _MANY, _SMOOTH = 0.4, 2000, 0.97
_USUAL_STEP_CODE = -32
_LONG_VECTOR = 128  # from here, a bulk layer's biases and steps go in bulk too


def _modelled(layers: Mapping[int, Array]) -> set[int]:
    """The layers that get the context model: the cheapest first, while the budget lasts."""
    nonzeros = {key: np.count_nonzero(values) for key, values in layers.items()}
    decisions = {
        key: values.size + 2 * int(np.frexp(values)[1].sum())  # two more for each bit of length
        for key, values in layers.items()
        if values.size <= _DECISION_BUDGET and not _is_smooth(values)
    }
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


def blank(shape: tuple[int, ...], biases: int) -> Weights:
    """What a reader knows of a layer before its numbers. It takes no memory."""
    zero = np.zeros(1, np.float32)
    return Weights(np.broadcast_to(np.int32(0), shape), zero, np.broadcast_to(zero, biases))


class Numbers:
    """Codes one layer after another, in either direction. A reader passes blanks."""

    def __init__(self, coder: Coder, blocks: bool = False) -> None:
        """With `blocks`, a layer may have steps along its columns too."""
        self.coder, self.blocks, self.modelled_weights = coder, blocks, 0
        self.layer_bytes: list[int] = []

    @property
    def spent(self) -> int:
        return self.coder.spent

    def program(self, program: Program) -> Program:
        layers = {index: layer.weights for index, layer in program.layers.items()}
        grids = {index: Grid.of_layer(program, index) for index in layers}
        return program.with_weights(self._layers(layers, grids))

    def state(self, state: State) -> State:
        layers = dict(enumerate(layer.weights for layer in state.layers.values()))
        grids = {index: Grid.of_tensor(weights.values.shape) for index, weights in layers.items()}
        coded = self._layers(layers, grids).values()
        return state.with_weights(dict(zip(state.layers, coded, strict=True)))

    def _layers(
        self, layers: Mapping[int, Weights], grids: Mapping[int, Grid]
    ) -> dict[int, Weights]:
        coder, sides, small = self.coder, dict.fromkeys(layers, 1), set()
        if coder.writes:
            found = {key: grids[key].tiles_of(w.values) for key, w in layers.items()}
            sides = {key: tiles.side for key, tiles in found.items()}
            small = _modelled({key: found[key].gathered(w.values) for key, w in layers.items()})
        coded: dict[int, Weights] = {}
        for key, weights in layers.items():
            start = self.spent
            scales = self._scales(key, weights, key not in small)
            tiles = code_tiles(coder, grids[key], sides[key])
            values = weights.values
            if coder.writes:
                values = tiles.gathered(values)
                within("a weight", max(int(values.max()), -int(values.min())), MAX_MAGNITUDE)
            elif tiles.side > 1:
                values = blank((len(values), len(tiles.grid.positions)), 0).values
            if coder.flag("modelled", key in small):
                self.modelled_weights += values.size
                within("context-coded weights", self.modelled_weights, MAX_MODELLED_WEIGHTS)
                values = code_matrix(coder, key, values.reshape(len(values), -1), tiles.grid)
            else:
                values = self._bulk(values)
            coded[key] = Weights(tiles.spread(values, weights.values.shape), *scales)
            self.layer_bytes.append(self.spent - start)
        return coded

    def _scales(self, key: int, weights: Weights, in_bulk: bool) -> tuple[Array, Array, float]:
        coder = self.coder
        count = len(weights.values) if coder.flag("row steps", len(weights.step) > 1) else 1
        every = code_of(weights.step).reshape(len(weights.step), -1)
        given = np.broadcast_to(every[:, 0], count)
        usual = int(np.sort(given)[count // 2]) - _USUAL_STEP_CODE
        usual = _USUAL_STEP_CODE + coder.integer("step", usual)
        codes = np.array([usual])
        if count > 1:
            codes = usual + self._vector("row step", given - np.int64(usual), in_bulk)
        if self.blocks and (more := coder.natural("blocks", every.shape[1] - 1)):
            require(not weights.values[0].size % (more + 1), "its blocks do not divide a row")
            codes = codes[:, None] + self._across(every - every[:, :1], (count, more + 1))
        within("a step's code", int(np.abs(codes).max()), MAX_CODE)
        if not len(weights.bias):
            return step_of(codes), np.zeros(0, np.float32), 0.0
        bias_code = usual + coder.integer("bias step", int(code_of(weights.bias_step)) - usual)
        within("a step's code", abs(bias_code), MAX_CODE)
        bias_step = step_of(bias_code)
        multiples = np.rint(weights.bias / bias_step).astype(np.int64)
        multiples = self._vector(("bias", key), multiples, in_bulk)
        return step_of(codes), multiples.astype(np.float32) * bias_step, float(bias_step)

    def _across(self, offsets: Array, shape: tuple[int, int]) -> Array:
        """How each block's step code differs from the first of its row. Often rows are alike."""
        alike = self.coder.flag("alike rows", bool((offsets == offsets[0]).all()))
        shape = 1 if alike else shape[0], shape[1]
        return self._bulk(offsets[: shape[0]] if self.coder.writes else blank(shape, 0).values)

    def _vector(self, name: Hashable, values: Array, in_bulk: bool) -> Array:
        if self._goes_in_bulk(values, in_bulk):
            return self._bulk(values[None].astype(np.int32))[0].astype(np.int64)
        return np.array([self.coder.integer(name, value) for value in values.tolist()])

    def _goes_in_bulk(self, vector: Array, wanted: bool) -> bool:
        fits = wanted and np.abs(vector).max() <= MAX_MAGNITUDE
        return len(vector) >= _LONG_VECTOR and self.coder.flag("bulk vector", bool(fits))

    def _bulk(self, values: Array) -> Array:
        if self.coder.writes:
            self.coder.block(bulk.encode(values))
            return values
        return bulk.decode(self.coder.block(), values.shape)

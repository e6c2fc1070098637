"""Foresees sizes and the divergence at any price, and steers the price to a size."""

from collections.abc import Callable, Mapping
from math import log

import numpy as np
import torch
from torch import Tensor

from bcdl.capture.calls import as_array
from bcdl.codec import bulk
from bcdl.codec.shifts import unshifted
from bcdl.compression.calibrate.fisher import Effect
from bcdl.compression.network.base import Key
from bcdl.compression.quantize.curvature import typical
from bcdl.compression.quantize.layer import Layer
from bcdl.graph.steps import code_of
from bcdl.graph.weights import Array, Weights

_LOG_PRICES = np.arange(-50.0, 5.0, 0.5)
_QUANTILES = 64
_BYTES_A_NAT = 1 / (8 * log(2))
_UNREACHED_BYTES, _ROW_BYTES = 0.6, 0.5  # of such a weight; of a step or a bias
_PRIOR_SHARE = 0.02  # the forecast's own scale counts like this share of the budget
_MOST_SWING = 8.0  # a layer's price stays within this factor of the price so far
# A layer that takes this share of the bytes left is rounded again, if its price was not near,
_LARGE_SHARE, _NEAR, _RETRIES = 0.25, 1.2, 2
_SLIGHT_SHARE = 0.005  # unless it is no more than this share of the whole


class Forecast:
    """By reverse water-filling. Along an eigenvector of the curvature, leaving a weight out would
    cost x times the price over 2. It takes about ½ log(x·2πe/12) nats if x is large, and then
    costs half the price. If x is small it takes nothing."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.bytes: dict[Key, Array] = {}  # at each of the prices
        self._divergence = np.zeros(len(_LOG_PRICES))

    def add(self, key: Key, layer: Layer, effect: Effect) -> None:
        count, width = layer.weight.numel(), layer.weight.shape[1]
        count = count if layer.kept is None else int(layer.kept.sum())
        sides = _ROW_BYTES * (len(layer.weight) + len(layer.bias))
        least = _UNREACHED_BYTES * width * int(effect.coarsest.isfinite().sum())
        columns = layer.weight.new_full((1,), 1 / width)
        if effect.columns:
            columns = effect.columns.spectrum() + effect.doubt * typical(effect.columns.diagonal)
        rows = effect.rows.scaled(layer.variances).spectrum()
        prices = np.exp(_LOG_PRICES)[:, None]
        x = np.outer(_quantiles(rows), _quantiles(columns)).ravel() / prices
        nats = np.minimum(np.log1p(2 * x**2) / 4, log(2 * self.limit + 1))
        self.bytes[key] = sides + np.maximum(count * nats.mean(1) * _BYTES_A_NAT, least)
        self._divergence += count * (prices * x / np.hypot(1, x)).mean(1) / 2

    def price(self, divergence: float) -> float:
        """That is foreseen to give this divergence."""
        if not divergence:
            return 0
        logs = np.log(self._divergence + np.finfo(float).tiny)
        return float(np.exp(np.interp(log(divergence), logs, _LOG_PRICES)))


def _quantiles(descending: Tensor) -> Array:
    places = (torch.arange(_QUANTILES) + 0.5) * len(descending) / _QUANTILES
    return as_array(descending)[places.long().numpy()].astype(np.float64)


def estimate(weights: Weights) -> float:
    """About the bytes that they take in the file."""
    multiples = np.rint(weights.bias / (weights.bias_step or 1)).clip(-32767, 32767)
    vectors = (
        code_of(weights.step).reshape(len(weights.step), -1)[:, 0],
        multiples.astype(np.int32),
    )
    return sum(map(bulk.estimate, (unshifted(weights.values), *(row[None] for row in vectors))))


class Steering:
    """Spends `budget` bytes in one pass. Each layer gets the price at which the forecast for the
    layers that remain, scaled by how it has fared so far, equals the bytes that remain."""

    def __init__(self, forecast: Mapping[Key, Array], budget: float) -> None:
        self.pending, self.budget = dict(forecast), budget
        self.learnt: dict[Key, Array] = {}  # the forecast, mended by what each layer took
        self.spent = self._log_prices = 0.0
        self._taken = self._foreseen = _PRIOR_SHARE * abs(budget) + 1

    def __call__(self, key: Key, at: Callable[[float], Weights]) -> Weights:
        own = self.pending.pop(key)
        scale = self._taken / self._foreseen
        others, mended = scale * sum(self.pending.values()), scale * own
        log_price = self._log_price(mended + others)
        for retries in reversed(range(_RETRIES + 1)):
            weights = at(float(np.exp(log_price)))
            size, foreseen = estimate(weights), float(np.interp(log_price, _LOG_PRICES, own))
            mended = own * size / foreseen
            better = self._log_price(mended + others)
            left = self.budget - self.spent
            large = size > max(_LARGE_SHARE * left, _SLIGHT_SHARE * self.budget)
            if not retries or not large or abs(better - log_price) < log(_NEAR):
                break
            log_price = better
        self.learnt[key] = mended
        self.spent += size
        if not large:  # a large one, such as an embedding table, says little about the others
            self._taken += size
            self._foreseen += foreseen
        self._log_prices += size * log_price
        return weights

    def _log_price(self, sizes: Array) -> float:
        wanted = float(np.interp(self.spent - self.budget, -sizes, _LOG_PRICES))
        if self.spent < self.budget / 2 or not self.spent:
            return wanted
        usual = self._log_prices / self.spent
        return min(max(wanted, usual - log(_MOST_SWING)), usual + log(_MOST_SWING))

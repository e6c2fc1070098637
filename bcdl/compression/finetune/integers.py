"""Integer weights that can be trained, and the price of their size.

All layers lie in one vector, weights first and then biases, so that a step takes a few
operations however many layers there are.
"""

from dataclasses import dataclass
from math import exp, log2
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bcdl.capture.calls import as_array
from bcdl.codec.grids import Tiles
from bcdl.compression.network.base import Key, Network
from bcdl.graph.limits import MAX_MAGNITUDE
from bcdl.graph.steps import snap
from bcdl.graph.weights import Array, Weights

_KNEE = 0.3  # the rate of a weight is log(1 + |q| / _KNEE)
_SLAB = 0.5  # of that rate, for a nat of the Gaussian prior of a layer's nonzeros
_NOISY_FROM = 0.25  # a smaller |q| is on its way to zero, and is left in peace
_WIDTH_PRICE = 0.3  # the rate overstates what a wider step saves in the file
_SIGN_AND_SIZE_BITS, _TYPICAL_BITS = 2, 6  # of a nonzero: without its place, and with it
_DENSITIES = (1e-3, 0.5)  # beyond these, a place gets no dearer and no cheaper
_WINDOW, _FRESH = 1024, 65  # of each window of random numbers, so many are new


@dataclass(frozen=True)
class Rules:
    """For one round."""

    hard: bool
    price: float  # of the rate of a typical nonzero
    use_price: float = 0.0  # of each of its multiply-adds
    limit: int = MAX_MAGNITUDE  # the largest integer allowed
    pace: float = 0.0  # how far the log of a step may move for each update
    hides_small: bool = False  # weights without noise count as zero, or a norm would amplify them


class _Layer(NamedTuple):
    shape: tuple[int, ...]
    tiles: Tiles
    step: Array
    bias_step: float
    width_price: float
    is_table: bool


class TrainableIntegers(nn.Module):
    """A weight is q * step. While soft, it has a uniform posterior as wide as the step, which
    imitates rounding. Once hard, q is rounded and its gradient passes through."""

    def __init__(self, network: Network, rules: Rules, device: torch.device) -> None:
        super().__init__()
        self.rules, self.layers, self.members = rules, dict[Key, _Layer](), {}
        weights, biases, tables = [], [], network.lookups
        for key, old in network.weights.items():
            step, bias_step = old.step, old.bias_step
            if rules.hard:
                step, bias_step = snap(step), float(snap(bias_step))
            tiles, shape = network.grid(key).tiles_of(old.values), old.values.shape
            steps = old.spread(step).reshape(len(step), -1)
            q = tiles.gathered(old.values * old.spread(old.step / step)).reshape(shape[0], -1)
            nonzero = np.abs(q) > 0.5
            cost = _relative_cost(q, nonzero)
            price = rules.price * cost + rules.use_price * network.positions(key) * tiles.side**2
            pull = _SLAB * rules.price / _mean(q * q, nonzero)
            weights.append(np.broadcast_arrays(q, steps, price, pull))
            # A layer without a bias gets none, as it would cost bytes.
            scale = bias_step * old.bias.any()
            biases.append(np.broadcast_arrays(old.bias / bias_step, scale, 0, 0))
            # A doubled step saves a bit of each nonzero, whatever its place costs.
            width_price = _WIDTH_PRICE / _mean(cost, nonzero)
            self.layers[key] = _Layer(shape, tiles, step, bias_step, width_price, key in tables)
            if tiles.side > 1:
                self.members[key] = torch.tensor(tiles.members, device=device)
        self.sizes = [part[0].size for part in (*weights, *biases)]
        self.count = sum(self.sizes[: len(weights)])  # of the weights
        start, self.scale, self.price, self.pull = (
            torch.from_numpy(np.concatenate(parts, axis=None, dtype=np.float32)).to(device)
            for parts in zip(*weights, *biases, strict=True)
        )
        self.q = nn.Parameter(start)
        # Summed over the updates: how the loss rises with the log of each posterior's width.
        self.harm, self.updates = torch.zeros_like(self.scale), self.scale.new_zeros(())

    def forward(self) -> dict[Key, tuple[Tensor, Tensor]]:
        """Each weight and its bias."""
        placed = self._paired(_Priced.apply(self.q, self))
        for key, members in self.members.items():
            weight, bias = placed[key]
            placed[key] = weight.index_select(1, members).view(self.layers[key].shape), bias
        return placed

    def split(self, vector: Tensor) -> list[Tensor]:
        """Views of each weight, which has a column for each tile, and then of each bias."""
        parts = list(vector.split_with_sizes(self.sizes))
        for index, (shape, tiles, *_) in enumerate(self.layers.values()):
            parts[index] = parts[index].view(shape if tiles.side == 1 else (shape[0], -1))
        return parts

    def soft_sizes(self) -> dict[Key, Tensor]:
        """Rows times columns, each counted less as it nears zero, times a kernel or tile."""
        sizes: dict[Key, Any] = {}
        for key, (q, _) in self._paired(self.split(self.q)).items():
            power = q.square().reshape(*q.shape[:2], -1).sum(2)
            sizes[key] = q[0, 0].numel() * self.layers[key].tiles.side ** 2
            for axis in (0, 1):
                norms = (power.sum(axis) + 1e-6).sqrt()
                sizes[key] = sizes[key] * (2 * norms / (norms + norms.detach().mean())).sum()
        return sizes

    @torch.no_grad()
    def weights(self) -> dict[Key, Weights]:
        """The same weights, on steps that have moved toward where a wider posterior costs as much
        loss as it saves rate."""
        rules, updates, size = self.rules, float(self.updates), self.q.abs()
        qs, harms, savings = (
            self._paired(self.split(vector.cpu()))
            for vector in (self.q, self.harm, updates * self.price * size / (size + _KNEE))
        )
        found: dict[Key, Weights] = {}
        for key, layer in self.layers.items():
            harm, saving = float(harms[key][0].sum()), float(savings[key][0].sum())
            saving, width = layer.width_price * saving, 1.0
            # The rows of a table that the data never reads could not object to a wider step.
            if saving and not layer.is_table:
                newton = (saving - harm) / (saving + abs(harm))  # harm goes with the width squared
                width = exp(min(1, rules.pace * updates) * newton)
            q, bias = qs[key]
            values = as_array((q / width).clamp(-rules.limit, rules.limit))
            found[key] = Weights(
                layer.tiles.spread(values, layer.shape),
                layer.step * width,
                as_array(bias * layer.bias_step),
                layer.bias_step * width,
            )
        return found

    def _paired(self, parts: list[Tensor]) -> dict[Key, tuple[Tensor, Tensor]]:
        return {key: (parts[i], parts[len(self.layers) + i]) for i, key in enumerate(self.layers)}


class _Priced(torch.autograd.Function):
    """The weights and biases as the net sees them. The slope of the price joins the gradient."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, soft: TrainableIntegers) -> tuple[Tensor, ...]:
        size, blur, limit = q.abs(), None, soft.rules.limit
        if soft.rules.hard:
            seen = q.round()
        else:  # a mask of floats takes half the time of one of booleans
            noisy = torch.gt(size, _NOISY_FROM, out=torch.empty_like(q))
            blur = _uniform_like(q).mul_(noisy)
            blur[soft.count :].zero_()
            seen = q + blur
            if soft.rules.hides_small:
                seen[: soft.count] *= noisy[: soft.count]
        if limit < MAX_MAGNITUDE:
            weights = seen[: soft.count].clamp_(-limit, limit)
            if blur is not None:  # a clipped weight widens with its step
                blur[: soft.count] = blur[: soft.count].where(weights.abs() < limit, weights)
        slope = q.sign().mul_(soft.price).div_(size.add_(_KNEE)).addcmul_(q, soft.pull)
        ctx.soft = soft
        ctx.save_for_backward(slope, blur)
        return tuple(soft.split(seen.mul_(soft.scale)))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        soft, (slope, blur) = ctx.soft, ctx.saved_tensors
        grad = torch.cat([part.reshape(-1) for part in grads]).mul_(soft.scale)
        if blur is not None:
            soft.harm.addcmul_(grad, blur)
            soft.updates += 1
        for index, layer in enumerate(soft.layers.values()):
            if layer.is_table:  # a row that the data never reads has had no chance to earn its bits
                soft.split(slope)[index].mul_(grads[index].any(1, keepdim=True))
        return grad.add_(slope), None


def _mean(values: Array, nonzero: Array) -> float:
    return float((values.sum(where=nonzero) + 1) / (nonzero.sum() + 1))


def _relative_cost(q: Array, nonzero: Array) -> Array:
    """What a nonzero costs here, against a typical one. As in the file, that is more in a sparse
    row or column, and more in a layer of large integers."""
    overall = (nonzero.sum() + 1) / (nonzero.size + 2)
    rows, columns = ((nonzero.sum(a) + 1) / (nonzero.shape[a] + 1 / overall) for a in (1, 0))
    density = np.multiply.outer(rows / overall, columns, dtype=np.float32).clip(*_DENSITIES)
    bits = np.log2(1 / density - 1) + (_SIGN_AND_SIZE_BITS + log2(_mean(np.abs(q), nonzero)))
    return bits / _TYPICAL_BITS


def _uniform_like(q: Tensor) -> Tensor:
    """Noise within ±1/2, as overlapping windows of one stream, since drawing is slow."""
    windows = len(q) // _WINDOW + 1
    stream = q.new_empty(_WINDOW + _FRESH * windows).uniform_(-0.5, 0.5)
    return stream.as_strided((windows, _WINDOW), (_FRESH, 1)).reshape(-1)[: len(q)]

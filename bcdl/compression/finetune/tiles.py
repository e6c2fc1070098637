"""A dense layer that reads an image can give neighbouring pixels one weight. The file then holds
that once, and the decoded layer is an ordinary one."""

from dataclasses import replace

import numpy as np

from bcdl.compression.network.base import Key, Network
from bcdl.errors import require
from bcdl.graph.weights import Weights


def tileable(network: Network) -> list[Key]:
    dense = (key for key, weights in network.weights.items() if weights.values.ndim == 2)
    return [key for key in dense if network.grid(key).takes_tiles]


def check_takes_tiles(network: Network) -> None:
    require(
        tileable(network),
        "tune.tile is for a dense layer that reads a flattened image or map of 8 x 8 or more. "
        "This model has none. Leave tune.tile out.",
    )


def tileable_share(network: Network) -> float:
    """Of the nonzero weights."""
    counts = {key: np.count_nonzero(weights.values) for key, weights in network.weights.items()}
    return float(sum(counts[key] for key in tileable(network)) / max(sum(counts.values()), 1))


def tiled(network: Network, side: int) -> Network:
    """Each square of this side gets the mean of its weights. Tuning keeps equal ones equal."""

    def averaged(key: Key) -> Weights:
        old, tiles = network.weights[key], network.grid(key).tiles(side)
        members = np.asarray(tiles.members)
        sums = np.zeros((len(tiles.grid.positions), len(old.values)), old.values.dtype)
        np.add.at(sums, members, old.values.T)
        means = sums.T / np.bincount(members).astype(sums.dtype)
        return replace(old, values=tiles.spread(means, old.values.shape))

    return network.with_weights({key: averaged(key) for key in tileable(network)})

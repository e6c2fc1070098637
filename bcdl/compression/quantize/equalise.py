"""Per-channel scales for outputs and inputs in unlike units. With one step for a whole layer, the
smallest would round away."""

from dataclasses import replace

import numpy as np

from bcdl.capture.calls import Inputs, tensors_in
from bcdl.compression.data import Data
from bcdl.compression.network.base import Key, Network
from bcdl.compression.quantize.inputs import read_inputs
from bcdl.errors import require
from bcdl.graph.weights import Array, along_channels

_UNLIKE_ROWS, _UNLIKE_COLUMNS = 8, 32  # the factor between their weights that calls for it
_MATTERS = 0.1  # of the effect of the strongest input


def equalised(
    network: Network, example: Inputs, data: Data | None
) -> tuple[Network, dict[str, Array]]:
    """The same function, and by layer name what its values were divided by."""
    scales, weights = {}, {}
    for key, old in network.weights.items():
        finite = all(np.isfinite(x).all() for x in (old.values, old.step, old.bias))
        name = network.origin(key).name
        require(finite, f"Layer {name} holds numbers that are not finite. Train it again.")
    for key in set() if network.task and network.task.has_classes else network.heads:
        old = network.weights[key]
        if _are_unlike(sizes := _sizes(old.values, 0), _UNLIKE_ROWS):
            units = np.where(sizes > 0, sizes / sizes.max(), 1)
            scale = scales[network.origin(key).name] = along_channels(units, old.values.ndim)
            weights[key] = replace(old, values=old.values / scale, step=old.step * units)
    network = network.with_weights(weights)

    has_units = any(x.is_floating_point() for x in tensors_in(example))  # as tokens have not
    columns = _columns(network, data) if has_units else {}
    for key, scale in columns.items():
        name, rank = network.origin(key).name, network.weights[key].values.ndim
        scales[name] = scales.get(name, 1) * along_channels(scale, rank - 1)
    return network.with_column_steps(columns), scales


def _columns(network: Network, data: Data | None) -> dict[Key, Array]:
    """Small weights on a large input matter as much as any. Where inputs cannot be seen, all
    are taken to."""
    sizes = {key: _sizes(network.weights[key].values, 1) for key in network.firsts}
    sizes = {key: each for key, each in sizes.items() if _are_unlike(each, _UNLIKE_COLUMNS)}
    readings = read_inputs(network, data.train) if sizes and data else {}
    found = {}
    for key, size in sizes.items():
        effect = size * _sizes(readings[key].deviation, 1) if key in readings else size > 0
        effect = effect / (effect.max() or 1)
        if _are_unlike(size[effect >= _MATTERS], _UNLIKE_COLUMNS):
            scale = np.where(size > 0, size / effect.clip(_MATTERS), size.max()) / size.max()
            found[key] = np.exp2(np.rint(np.log2(scale)).clip(-30, 30)).astype(np.float32)
    return found


def _sizes(values: Array, axis: int) -> Array:
    """The root mean square of each row, or of each input channel's weights."""
    lines = values.swapaxes(0, axis)
    return np.sqrt(np.square(lines.reshape(len(lines), -1)).mean(1))


def _are_unlike(sizes: Array, factor: float) -> bool:
    return bool(sizes.max(initial=0) > factor * sizes.min(where=sizes > 0, initial=np.inf))

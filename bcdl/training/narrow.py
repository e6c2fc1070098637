"""Sets dead units aside for an epoch, so that training gets cheaper as the net gets smaller."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bcdl.capture.calls import tensors_in
from bcdl.graph.ops import Mask
from bcdl.graph.program import Program
from bcdl.graph.shrink import needed_units
from bcdl.graph.weights import Weights
from bcdl.methods.base import NoisyLayer
from bcdl.methods.convert import noisy_layers

Units = Mapping[str, tuple[Mask, Mask]]  # each layer's live rows and columns


def live_units(program: Program, model: nn.Module) -> Units:
    """The rows and columns that training still has to compute, for each layer that can prune."""
    noisy, kept, silent = noisy_layers(model), {}, {}
    names = {index: layer.origin.name for index, layer in program.layers.items() if layer.origin}
    for index, name in names.items():
        old = program.layers[index].weights
        alive = np.ones(old.values.shape, bool)
        if name in noisy and (posterior := noisy[name].posterior()).score is not None:
            weights = (posterior.score < noisy[name].threshold).expand_as(posterior.mean)
            alive = weights.cpu().numpy().reshape(alive.shape)
            if posterior.bias_score is not None:
                silent[index] = ~np.asarray(alive.reshape(len(alive), -1).any(1))
        kept[index] = Weights.of(alive.astype(np.float32), old.bias)
    units: dict[str, tuple[Mask, Mask]] = {}
    for index, (made, read) in needed_units(program.with_weights(kept), silent).items():
        if names.get(index) in noisy:
            rows, columns = units.get(names[index], (made, read))  # a layer may run twice
            units[names[index]] = (rows | made, columns | read)
    return units


@contextmanager
def narrowed(model: nn.Module, optimizer: torch.optim.Optimizer, units: Units) -> Iterator[None]:
    """Inside, parameters and optimiser state hold the live units alone. Afterwards they have their
    full shapes again, so everything else sees the original numbering."""
    with ExitStack() as stack:
        for name, layer in noisy_layers(model).items():
            if name not in units or layer.product.groups > 1 or layer.posterior().score is None:
                continue
            if not _lines_up(layer):
                continue
            rows, columns = (torch.from_numpy(mask).to(layer.weight.device) for mask in units[name])
            if not (rows.all() and columns.all()):
                stack.enter_context(_narrowed(layer, optimizer, rows, columns))
        yield


def _lines_up(layer: NoisyLayer) -> bool:
    """Whether its tensors' axes are known to be its units. A buffer's could mean anything."""
    return not any(buffer.dim() for buffer in layer.buffers()) and all(
        p.dim() and all(n in (1, m) for n, m in zip(p.shape[:2], layer.weight.shape, strict=False))
        for p in layer.parameters()
    )


@contextmanager
def _narrowed(
    layer: NoisyLayer, optimizer: torch.optim.Optimizer, rows: Tensor, columns: Tensor
) -> Iterator[None]:
    # Dead weights take the prior's mean, so that evaluation leaves them out as training does.
    layer.weight.data[~rows] = 0
    layer.weight.data[:, ~columns] = 0
    if layer.bias is not None:
        layer.bias.data[~rows] = 0
    kept = rows.nonzero()[:, 0], columns.nonzero()[:, 0]
    aside = []
    for parameter in layer.parameters():
        index = _index(parameter, *kept)
        moments = [t for t in tensors_in(optimizer.state.get(parameter, {})) if t.dim()]
        for tensor in (parameter, *moments):
            aside.append((tensor, tensor.data, index))
            tensor.data = tensor.data[index].contiguous()
    layer.live = (*kept, len(rows))
    try:
        yield
    finally:
        layer.live = None
        layer.zero_grad()
        for tensor, whole, index in aside:
            whole[index] = tensor.data
            tensor.data = whole


def _index(parameter: Tensor, rows: Tensor, columns: Tensor) -> Any:
    """An axis of length 1 is shared by all units, and stays."""
    rows = rows if len(parameter) > 1 else rows.new_zeros(1)
    if parameter.dim() == 1 or parameter.shape[1] == 1:
        return rows
    return rows[:, None], columns

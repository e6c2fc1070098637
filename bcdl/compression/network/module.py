"""The user's own module as a network. Its file holds the state dict, and no graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import nn

from bcdl.capture.paged import Paged, paged, recent
from bcdl.capture.precision import widen
from bcdl.capture.state import holders, pageable, state_of, tensors_of, weight_of
from bcdl.codec import file
from bcdl.codec.state import Entry, Rounded, State
from bcdl.codec.widths import Widths
from bcdl.compression.network.base import Key, Network, Runner, Slot
from bcdl.export.footprint import narrowest
from bcdl.graph.ops import Origin
from bcdl.graph.weights import Array, Weights, along_channels
from bcdl.groups.narrowing import narrow
from bcdl.methods.copying import copy_of
from bcdl.scratch import Scratch

_LINEAR = ("Linear", "Conv1d", "Conv2d", "Conv3d", "Conv1D")
_TABLES = nn.Embedding | nn.EmbeddingBag
_FEW_ROWS = 16  # a layer with no more outputs than this may well be one of several heads


@dataclass(frozen=True, eq=False)
class ModuleNetwork(Network):
    """It takes inputs as the module does, computes in float32, and its keys are tensor names."""

    module: nn.Module  # never run: each runner has a copy
    state: State
    origins_by_key: bool = False
    widths: Widths = field(default_factory=Widths)

    @classmethod
    def of(cls, module: nn.Module) -> "ModuleNetwork":
        """`module` is a copy that nobody else holds."""
        return cls(module.eval(), state_of(module))

    @property
    def stored(self) -> State:
        return self.state

    @cached_property
    def weights(self) -> dict[Key, Weights]:
        return {name: layer.weights for name, layer in self.state.layers.items()}

    def with_weights(self, weights: Mapping[Key, Weights]) -> "ModuleNetwork":
        return self.with_stored(self.state.with_weights({str(k): w for k, w in weights.items()}))

    def with_stored(self, stored: file.Model) -> "ModuleNetwork":
        assert isinstance(stored, State)
        return replace(self, state=stored)

    def runner(self, device: torch.device) -> Runner:
        return self._runner(device, None)

    def lean_runner(self, device: torch.device) -> Runner:
        return self._runner(device, self._scratch)

    def stowed(self, weights: Weights) -> Weights:
        if self._scratch is None:
            return weights
        read = self._scratch.put(narrowest(weights.values))
        return weights.deferred(lambda: read().astype(np.int32))

    @cached_property
    def _scratch(self) -> Scratch | None:
        return Scratch() if self.state.is_large else None

    def _runner(self, device: torch.device, scratch: Scratch | None) -> Runner:
        """It holds what `load_into` would give the model."""
        held, keep = self.module.state_dict(keep_vars=True), recent()
        lazy = set(map(id, pageable(self.module))) if scratch else set()
        stand_ins: dict[int, torch.Tensor] = {}
        for entry, tensor in tensors_of(self.state, lazily=True):
            if id(held[entry.names[0]]) in lazy and entry.names[0] in self.state.layers:
                fetch = partial(_to_read, self.state.layers[entry.names[0]])
                tensor = paged(fetch, entry.shape, torch.float32, device, keep)
            else:
                dtype = torch.float32 if tensor.is_floating_point() else None
                tensor = tensor.to(device, dtype, copy=isinstance(tensor, Paged))
            if isinstance(held[entry.names[0]], nn.Parameter):
                tensor = nn.Parameter(tensor, False)
            stand_ins |= {id(held[name]): tensor for name in entry.names}
        dtypes = {tensor.dtype for tensor in held.values() if tensor.is_floating_point()}
        module = widen(copy_of(self.module, stand_ins), dtypes).to(device)
        for table in module.modules():
            if isinstance(table, _TABLES):
                table.sparse = False  # tuning and calibration need dense gradients
        owners = holders(module)

        def places(entry: Entry | None) -> list[tuple[nn.Module, str]]:
            return owners[id(stand_ins[id(held[entry.names[0]])])] if entry else []

        slots: dict[Key, Slot] = {}
        for key, (weight, bias, transposed, weights) in self.state.layers.items():
            owner, name = places(weight)[0]
            linear = name == "weight" and type(owner).__name__ in _LINEAR
            scales = None
            if weights.step.ndim > 1:
                steps = weights.step[0].repeat(weights.block[1])
                scales = torch.tensor(steps / steps.max(), dtype=torch.float32, device=device)
            slots[key] = Slot(places(weight), places(bias), transposed, linear, scales)
        return Runner(module, slots, scratch)

    def origin(self, key: Key) -> Origin:
        name = str(key)
        kept = [*map(np.arange, self.weights[key].shape[:2])]
        if not self.origins_by_key:
            for axis, mask in self.widths.of_weights(self.state.layers[name]).items():
                kept[axis] = np.flatnonzero(mask)
            name = name.removesuffix(".weight") if name != "weight" else ""
        return Origin(name, *kept)

    def narrowed(self, widths: Widths) -> "ModuleNetwork":
        module = copy_of(self.module, {id(each): each for each in self.module.parameters()})
        narrow(module, widths)
        return replace(self, module=module, state=widths.narrow(self.state), widths=widths)

    def shrunk(self) -> "ModuleNetwork":
        """Dead units stay, as zeros that cost next to nothing."""
        return self

    def renumbered(self) -> "ModuleNetwork":
        return replace(self, origins_by_key=True)

    @property
    def is_constant(self) -> bool:
        """An empty layer may be one branch of many, so only a wholly empty model is known to be."""
        return not any(weights.values.any() for weights in self.weights.values())

    @property
    def heads(self) -> set[Key]:
        few = {key for key, weights in self.weights.items() if weights.shape[0] <= _FEW_ROWS}
        return {*few, list(self.weights)[-1]} - self.lookups

    @property
    def firsts(self) -> set[Key]:
        return set(self.weights) - self.lookups

    def with_column_steps(self, scales: Mapping[Key, Array]) -> "ModuleNetwork":
        weights = {}
        for key, scale in scales.items():
            old = self.weights[key]
            values = old.values / along_channels(scale, old.values.ndim - 1)
            weights[key] = replace(old, values=values, step=np.outer(old.step, scale))
        return self.with_weights(weights)

    @cached_property
    def lookups(self) -> set[Key]:
        held, owners = self.module.state_dict(keep_vars=True), holders(self.module)
        return {
            key
            for key, layer in self.state.layers.items()
            for name in layer.weight.names
            if any(isinstance(owner, _TABLES) for owner, _ in owners[id(held[name])])
        }


def _to_read(layer: Rounded) -> torch.Tensor:
    """It may be the model's own memory."""
    if layer.weights.is_quantised or (layer.weights.step != 1).any():
        return weight_of(layer)
    return torch.from_numpy(layer.weights.values).transpose(0, int(layer.transposed))

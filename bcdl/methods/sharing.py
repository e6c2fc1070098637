"""One scale for each whole group, such as a head or a residual channel, so that it dies as one."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from bcdl.errors import BcdlError
from bcdl.groups.families import Family, structure_of
from bcdl.methods.base import NoisyLayer
from bcdl.methods.scale_mixture import ScaleMixture, Tie
from bcdl.methods.usage import scratch_copy


def share_scales(
    layers: Mapping[str, NoisyLayer], plain: nn.Module, args: Sequence[Any], kwargs: Any
) -> None:
    """`plain` is the net without noise, and is called with these arguments to find its groups."""
    mixtures = {
        name: layer
        for name, layer in layers.items()
        if isinstance(layer, ScaleMixture) and layer.group == "auto" and not layer.held
    }
    if not mixtures:
        return
    # A net that cannot be watched trains as well, with a scale for each unit.
    with suppress(BcdlError), scratch_copy(plain) as scratch:
        for family in structure_of(scratch, lambda: scratch(*args, **kwargs)).families:
            _share(family, mixtures)


def unshare_scales(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, ScaleMixture):
            layer.tie([])


def _share(family: Family, layers: Mapping[str, ScaleMixture]) -> None:
    """The scales are those on its makers' outputs, or else those on its readers' inputs."""
    on_outputs = [axis.owner in layers and layers[axis.owner].by_outputs for axis in family.makers]
    axes = family.makers if any(on_outputs) else family.readers
    members = [
        (layers[axis.owner], family.places[axis])
        for axis in axes
        if axis.owner in layers and layers[axis.owner].by_outputs == any(on_outputs)
    ]
    for layer, places in members:
        leader, theirs = (layer, places) if layer.has_layer_scale else members[0]
        firsts = np.broadcast_to(theirs[:, :1], places.shape)
        if (follows := (places != firsts) | (leader is not layer)).any():
            tie = Tie(leader, torch.tensor(firsts[follows]), torch.tensor(places[follows]))
            layer.tie([*layer.ties, tie])

"""Refits a layer to the inputs that it gets in the model as rounded so far.

With inputs X and the drift D = exact outputs - present outputs, the change of weights that
minimises |XΔᵀ - D|² + ridge·|Δ|² is Δᵀ = (XᵀX + ridge)⁻¹ XᵀD. Around that optimum the cost of any
further change has the curvature XᵀX + ridge, which is what rounding needs. A bias takes care of
the means, so X and D are then centred. Where the output joins a residual stream, D is the drift
of the sum.
"""

from dataclasses import replace

import torch
from torch import Tensor

from bcdl.compression.calibrate.fisher import doubt, most_positions, sample
from bcdl.compression.calibrate.lockstep import Stop, Stops
from bcdl.compression.quantize.layer import Layer, cholesky, damp
from bcdl.methods.products import fast_linear


def refit(
    layer: Layer, stops: Stops, emphases: dict[int, Tensor], generator: torch.Generator
) -> Layer:
    weight, centred = layer.weight, bool(len(layer.bias))
    groups, width = next(iter(stops.values()))[0].use.groups, weight.shape[1]
    square = weight.new_zeros(groups, width, width)
    cross = weight.new_zeros(groups, width, len(weight) // groups)
    mean, shift = torch.zeros_like(square[:, :1]), torch.zeros_like(cross[:, :1])
    weighed = sum((emphases[n].sum() for n in stops if n in emphases), weight.new_zeros(()))
    least = weighed / most_positions(width)
    shares, origin = [], None
    for batch, (ours, theirs) in stops.items():
        drift, emphasis = _drift(ours, theirs), emphases.get(batch)
        if emphasis is None or len(emphasis) != len(drift):  # it took another route this time
            continue
        chosen, share = sample(emphasis, least, generator)
        if not len(chosen):
            continue
        x = ours.use.inputs(chosen)
        drift = drift[chosen].unflatten(1, (groups, -1)).transpose(0, 1)
        if origin is None:  # sums about a point near the mean keep their precision
            origin = x.mean(1, keepdim=True) * centred
        x -= origin
        weighted = (x * share[:, None]).mT
        for sums, right in ((square, x), (cross, drift)):
            sums += weighted @ right if groups > 1 else fast_linear(weighted[0], right[0].T)
        mean += share[None] @ x * centred
        shift += share[None] @ drift * centred
        shares.append(share)
    if origin is None:
        return layer

    total = float(torch.cat(shares).sum())
    mean, shift = mean / total, shift / total
    square.baddbmm_(mean.mT, mean, beta=1 / total, alpha=-1)
    cross.baddbmm_(mean.mT, shift, beta=1 / total, alpha=-1)
    mean += origin
    power = square.diagonal(0, 1, 2).sum(1) + mean.square().sum((1, 2))
    power = power.clamp(min=torch.finfo().tiny)[:, None, None]
    columns = damp(square.div_(power), doubt(torch.cat(shares), width), layer.density)
    change = torch.cholesky_solve(cross / power, cholesky(columns))
    change = change.mT.flatten(0, 1) if layer.kept is None else change.mT.flatten(0, 1) * layer.kept
    shift = shift.flatten() if layer.kept is None else shift.flatten() * layer.kept.any(1)
    layer = replace(layer, bias=layer.bias + shift[: len(layer.bias)], mean=mean[:, 0])
    changed = weight + change
    return replace(layer, weight=changed, bias=layer.bias_for(changed), columns=columns)


def _drift(ours: Stop, theirs: Stop | None) -> Tensor:
    if theirs is None or theirs.output.shape != ours.output.shape:
        return ours.use.by_position(torch.zeros_like(ours.output))
    drift = theirs.output - ours.output
    if ours.added is not None and theirs.added is not None:
        drift += theirs.added - ours.added
    return ours.use.by_position(drift)

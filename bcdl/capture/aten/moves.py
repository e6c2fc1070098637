"""Operators that move numbers, or interpolate between them."""

from dataclasses import replace
from itertools import accumulate

import numpy as np

from bcdl.capture.aten.call import Call, axis_of, rule
from bcdl.capture.traced import Traced
from bcdl.errors import require
from bcdl.graph import ops
from bcdl.graph.ops import Shape


@rule("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
@rule("clone", "alias", "detach", "contiguous", "to", "_to_copy")
def _reshape(call: Call) -> Traced:
    return call.x.reshaped(call.result)


@rule("permute")
def _permute(call: Call) -> Traced:
    return call.x.permuted([axis_of(dim, call.result) for dim in call["dims"][1:]])


@rule("transpose")
def _transpose(call: Call) -> Traced:
    axes = list(range(len(call.result)))
    first, second = (axis_of(call[name], call.result) for name in ("dim0", "dim1"))
    axes[first], axes[second] = second, first
    return call.x.permuted(axes)


@rule("channel_shuffle", "pixel_shuffle", "pixel_unshuffle")
def _shuffle(call: Call) -> Traced:
    x, n = call.x, call["groups"] or call["upscale_factor"] or call["downscale_factor"]
    if call.name == "channel_shuffle":
        x = x.reshaped((n, x.shape[0] // n, int(np.prod(x.shape[1:])))).permuted([1, 0, 2])
        return x.reshaped(call.result)
    require(len(x.shape) == 3, "it must read channels, height and width")
    if call.name == "pixel_shuffle":
        x = x.reshaped((call.result[0], n, n, *x.shape[1:])).permuted([0, 3, 1, 4, 2])
    else:
        x = x.reshaped((x.shape[0], call.result[1], n, call.result[2], n)).permuted([0, 2, 4, 1, 3])
    return x.reshaped(call.result)


def _cropped(x: Traced, axis: int, kept: range) -> Traced:
    if len(kept) == x.shape[axis]:
        return x
    require(kept, "it leaves nothing")
    if axis == x.order[0]:
        return x.through(ops.Take(np.isin(range(x.shape[axis]), kept))).sized({axis: len(kept)})
    return x.along({axis: kept}, range, ops.Crop)


@rule("slice")
def _slice(call: Call) -> Traced:
    x = call.x
    if call.result == x.shape:
        return x
    axis = axis_of(call["dim"], x.shape)
    return _cropped(x, axis, range(x.shape[axis])[call["start"] : call["end"] : call["step"]])


@rule("split", "split_with_sizes", "chunk")
def _split(call: Call) -> list[Traced]:
    axis = axis_of(call["dim"], call.x.shape)
    edges = list(accumulate((shape[axis] for shape in call.results), initial=0))
    return [_cropped(call.x, axis, kept) for kept in map(range, edges, edges[1:])]


@rule("select", "unbind")
def _select(call: Call) -> Traced | list[Traced]:
    axis = axis_of(call["dim"], call.x.shape)
    places = range(call.x.shape[axis])

    def at(place: int) -> Traced:
        return _cropped(call.x, axis, range(place, place + 1)).reshaped(call.result)

    return at(places[call["index"]]) if call.name == "select" else list(map(at, places))


@rule("cat", "concat", "concatenate", "stack")
def _concatenate(call: Call) -> Traced:
    xs, axis = call["tensors"], axis_of(call["dim"], call.result)
    require(all(isinstance(x, Traced) for x in xs), "a constant cannot be concatenated")
    if call.name == "stack":
        xs = [x.reshaped((*x.shape[:axis], 1, *x.shape[axis:])) for x in xs]
    first = xs[0]
    xs = [x.arranged(first.order) for x in xs]
    if axis == first.order[0]:
        value = first.tape.emit(ops.Concat(), *(x.read() for x in xs))
    else:
        join = ops.Join(first.around(axis)[1])
        value = first.tape.emit(join, *(x.read(x.around(axis)[0]) for x in xs))
    return replace(first, value=value, shape=call.result)


@rule("pad")
def _pad(call: Call) -> Traced:
    x, mode, fill, padding = call.x, call["mode"], float(call["value"] or 0), {}
    if 0 < x.order[0] < len(x.shape) - 1:  # an input that came channels last, before a convolution
        x = x.arranged()
    for back, (before, after) in enumerate(zip(call["pad"][::2], call["pad"][1::2], strict=True)):
        if before or after:
            axis = axis_of(-1 - back, x.shape)
            require(mode == "constant" or min(before, after) >= 0, "its padding is negative")
            x = _cropped(x, axis, range(max(-before, 0), x.shape[axis] + min(after, 0)))
            if max(before, after) > 0:
                padding[axis] = (max(before, 0), max(after, 0))
    if padding and mode == "constant" and not fill and (channels := x.order[0]) in padding:
        mask = np.pad(np.ones(x.shape[channels], bool), padding.pop(channels))
        x = x.through(ops.Spread(mask)).sized({channels: len(mask)})
    return x.along(padding, lambda length: (0, 0), lambda both: ops.Pad(mode, both, fill))


def _resized(x: Traced, mode: ops.ResizeMode, sizes: dict[int, tuple[int, float]]) -> Traced:
    """`sizes` has the new length and the pitch, by axis."""
    return x.along(
        {axis: size for axis, size in sizes.items() if size[0] != x.shape[axis]},
        lambda length: (length, 0.0),
        lambda both: ops.Resize(mode, (both[0][0], both[1][0]), (both[0][1], both[1][1])),
    )


@rule("upsample_nearest1d", "upsample_nearest2d", "upsample_linear1d", "upsample_bilinear2d")
@rule("_upsample_nearest_exact1d", "_upsample_nearest_exact2d")
def _upsample(call: Call) -> Traced:
    x, sizes = call.x, {}
    mode: ops.ResizeMode = "nearest_exact" if "exact" in call.name else "nearest"
    if "linear" in call.name:
        mode = "linear_corners" if call["align_corners"] else "linear"
    for axis in range(1, len(x.shape)):
        size, factor = call.result[axis], (call["scale_factors"] or [0, 0])[axis - 1]
        rounded = factor and factor * x.shape[axis] != size
        sizes[axis] = (size, 1 / factor if rounded else 0.0)
    return _resized(x, mode, sizes)


def expanded(x: Traced, shape: Shape) -> Traced:
    require(len(shape) == len(x.shape), "it moves numbers between examples")
    return _resized(x, "nearest", {axis: (length, 0.0) for axis, length in enumerate(shape)})


rule("expand")(lambda call: expanded(call.x, call.result))

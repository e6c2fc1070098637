"""Compares a captured program with the model that it came from."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from bcdl.capture.calls import as_array, tensors_in
from bcdl.graph import interpreter
from bcdl.graph.program import Program
from bcdl.graph.weights import Array

PROBES = 4  # examples, of which half are the user's own
_NOISE = 0.25  # of the example's standard deviation
# Round-off in deep float32 nets stays well below these shares:
_OF_CHANNEL = 2e-3  # of an output channel's largest value
_OF_OUTPUT = 2e-5  # of the whole output's, for channels that are nearly 0
# Where a net magnifies round-off, as after a large offset, it is measured by a nudge to the inputs.
_NUDGE, _OF_NUDGE = 2**-22, 16
_AT_MOST = 0.05  # a model that gives another answer every time must not excuse itself

Forward = Callable[[Sequence[Tensor]], list[Tensor]]


def probes_near(examples: Sequence[Tensor], count: int) -> list[Tensor]:
    """Rows of the examples, then the same with noise, since an example may be all zeros."""
    generator, probes = torch.Generator().manual_seed(0), []
    for example in examples:
        rows = example[torch.arange(count) % len(example)].double().nan_to_num(0, 0, 0)
        noise = torch.randn(rows.shape, generator=generator, dtype=rows.dtype)
        rows[count // 2 :] += (_NOISE * spread(example) or 1) * noise[count // 2 :]
        if not example.is_floating_point():
            rows = rows.round().clamp(int(example.min()), max(int(example.max()), 1))
        probes.append(rows.to(example.dtype))
    return probes


def spread(example: Tensor) -> float:
    return float(example.double().std(correction=0).nan_to_num(0, 0, 0))


def difference(program: Program, forward: Forward, probes: list[Tensor]) -> str | None:
    """Says how the program's outputs differ from the model's, if by more than round-off."""
    with np.errstate(all="ignore"):
        actual = interpreter.predict(program, *_as_stored(program, probes))
    ours = actual if isinstance(actual, tuple) else (actual,)
    theirs = list(map(as_array, forward(probes)))
    if [y.shape for y in ours] != [y.shape for y in theirs]:
        return "in shape, at another batch size"
    if all(_agree(*pair) for pair in zip(ours, theirs, strict=True)):
        return None
    nudged = forward([x * (1 + _NUDGE) if x.is_floating_point() else x for x in probes])
    for y, expected, moved in zip(ours, theirs, nudged, strict=True):
        swing = (_largest(as_array(moved) - expected) / _largest(expected).clip(1e-30)).max()
        if not _agree(y, expected, min(_OF_CHANNEL + _OF_NUDGE * swing, _AT_MOST)):
            gap, size = np.abs(y - expected).max(), np.abs(expected).max()
            return f"by {gap:.3g}, on outputs of up to {size:.3g}"
    return None


def first_to_differ(
    program: Program,
    values: dict[str, int],
    model: nn.Module,
    forward: Forward,
    probes: list[Tensor],
) -> str:
    """The module where the two part. `values` has the last value that each module made."""
    theirs: dict[nn.Module, list[Tensor]] = {}

    def record(module: nn.Module, inputs: object, output: object) -> None:
        theirs.setdefault(module, []).extend(y.clone() for y in tensors_in(output))

    for path in values:
        model.get_submodule(path).register_forward_hook(record)
    forward(probes)
    ours: dict[int, Array] = {}

    def apply(index: int, xs: list[Array]) -> Array:
        return ours.setdefault(index + 1, program.nodes[index].op.apply(*xs))

    x, *others = _as_stored(program, probes, layout=False)
    with np.errstate(all="ignore"):
        program.run([x.reshape(len(x), *program.shapes[0]), *others], apply)
    for path in sorted(values, key=values.__getitem__):
        y, seen = ours.get(values[path]), theirs.get(model.get_submodule(path))
        # Sorted, because the program may hold the same numbers in another order.
        if y is not None and seen and y.size == seen[-1].numel():
            pair = (np.sort(z.reshape(len(y), 1, -1)) for z in (y, as_array(seen[-1])))
            if not _agree(next(pair), next(pair)):
                return path
    return ""


def _as_stored(program: Program, probes: list[Tensor], layout: bool = True) -> list[Array]:
    x, *others = map(as_array, probes)
    if program.signature.pixels:
        scale, shift = np.array(program.signature.scaling, np.float32).T[..., None]
        x = (x.reshape(len(x), len(scale), -1) - shift) / scale
    if layout and program.signature.layout == "channels_last":
        x = np.moveaxis(x.reshape(len(x), *program.signature.net_shape), 1, -1)
    return [x.reshape(len(x), -1), *others]


def _largest(y: Array) -> Array:
    """Of each channel."""
    finite = np.abs(np.nan_to_num(y, posinf=0, neginf=0))
    return finite.max((0, *range(2, y.ndim)), keepdims=True)


def _agree(ours: Array, theirs: Array, share: float = _OF_CHANNEL) -> bool:
    largest = _largest(theirs)
    allowed = share * largest + _OF_OUTPUT * largest.max()
    # Where the model itself gives no number, there is nothing to compare with.
    return bool(((np.abs(ours - theirs) <= allowed) | ~np.isfinite(theirs)).all())

"""The range of each value of a program, which the integer export scales its activations to."""

from dataclasses import replace
from math import prod

import numpy as np

from bcdl.errors import require
from bcdl.graph.interpreter import predict
from bcdl.graph.ops import Affine
from bcdl.graph.program import Extent, Program, Range
from bcdl.graph.steps import code_of, step_of
from bcdl.graph.weights import Array, along_channels

SAMPLE = 1024  # examples that are enough to measure on
_UNLIKE = 64  # a channel that is so much narrower than the input's range loses too many bits
_OFFSET = 1.5  # in reaches. Values that start from 0 have their centre at 1


def with_ranges(program: Program, examples: Array) -> Program:
    """Measures them on a batch, and rounds them outwards to what a file stores."""
    reach = np.zeros((len(program.shapes), 2))
    lows: list[Array] = []
    highs: list[Array] = []

    def watch(value: int, x: Array) -> None:
        reach[value] = np.maximum(reach[value], (-x.min(), x.max()))
        if value == program.entry:
            lows.append(x.min((0, *range(2, x.ndim))))
            highs.append(x.max((0, *range(2, x.ndim))))

    with np.errstate(all="ignore"):
        predict(program, np.asarray(examples, np.float32), watch=watch)
    require(
        np.isfinite(reach).all(),
        "The model's activations are not finite on these examples. Give examples with no NaN or "
        "infinity, like those that it was trained on.",
    )
    codes = code_of(reach)
    reach = np.where(reach > 0, step_of(codes + (step_of(codes) < reach)), 0)
    ranges = tuple(Range(-below, above) for below, above in reach.tolist())
    program = replace(program, ranges=ranges, byte_range=None, extents=())
    if program.signature.pixels or program.signature.rate:  # these go in as they are
        return program
    if byte_range := _byte_range(program, examples):
        return replace(program, byte_range=byte_range)
    return replace(program, extents=_extents(np.min(lows, 0), np.max(highs, 0)))


def entry_lines(program: Program) -> tuple[Array, Array]:
    """For each number of the entry: its place in an example, and its gain and offset."""
    places = program.entering(np.arange(prod(program.signature.shape))[None])[0]
    lines = np.stack([np.ones(places.shape), np.zeros(places.shape)])
    for op, _ in program.nodes[: program.entry]:
        if isinstance(op, Affine):
            lines = lines * along_channels(op.scale, places.ndim)
            lines[1] += along_channels(op.shift, places.ndim)
        else:
            lines, places = op.apply(lines), op.apply(places[None])[0]
    return places, lines


def _byte_range(program: Program, x: Array) -> tuple[float, float] | None:
    """What 0 and 255 became, if these values are bytes: as they are, over 255, or scaled in any
    other way that shows, as both ends occur."""
    if x.dtype == np.uint8:
        return 0.0, 255.0
    # A table's next row may hold a larger number.
    if program.signature.columns or len(np.unique(x[0])) > 256:
        return None
    levels = np.unique(x.astype(np.float32)).astype(np.float64)
    candidates = [(0.0, 1.0), (float(levels[0]), float(levels[-1]))]
    if len(program.signature.shape) > 1 and levels[-1] > 127:
        candidates.append((0.0, 255.0))
    for low, high in candidates if len(levels) > 2 else ():
        steps = (levels - low) / (high - low) * 255
        whole = np.rint(steps).clip(0, 255)
        # Coarser grids, such as that of fifths, lie on the bytes' by chance.
        if np.abs(steps - whole).max() < 1e-3 and (np.diff(whole) == 1).any():
            return low, high
    return None


def _extents(lows: Array, highs: Array) -> tuple[Extent, ...]:
    """Empty, if one range about 0 serves all channels."""
    centres, halves = np.array([highs + lows, highs - lows], np.float64) / 2
    if not (varies := halves > 0).any():
        return ()
    unlike = _UNLIKE * halves[varies].min() < (np.abs(centres) + halves).max()
    if not (unlike or np.linalg.norm(centres) > _OFFSET * np.linalg.norm(halves)):
        return ()
    # A channel that was constant may yet vary by as much as it is, or if it was 0, as others do.
    halves = np.where(varies, halves, np.where(centres, np.abs(centres), halves.max()))
    reaches = np.exp2(np.ceil(np.log2(halves * 4 / 3)).clip(-60, 60))
    centres = np.rint(2 * centres / reaches) * reaches / 2
    return tuple(map(Extent, centres.tolist(), reaches.tolist()))

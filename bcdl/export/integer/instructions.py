"""How many instructions integer C takes, without a compiler: how often each of its loops turns,
times what scripts/fit_sizes.py found a turn to take in an emulator."""

from collections import Counter
from collections.abc import Iterable
from math import log2, prod

import numpy as np

from bcdl.export.integer.blocks import Block
from bcdl.export.integer.layer import NO_POOL, Layer
from bcdl.export.integer.layout import Call, Layout
from bcdl.export.integer.loops import loop_of
from bcdl.export.integer.patches import Move
from bcdl.export.integer.sizes import FITTED, LEVELS
from bcdl.export.integer.spectrum import Spectrum
from bcdl.export.integer.stencil import Stencil
from bcdl.export.integer.steps import Step

Turns = dict[str, float]


def of_step(step: Step, room: int) -> dict[str, float]:
    return _priced(_turns(step, room))


def of_layout(layout: Layout) -> dict[str, int]:
    """For each core."""
    return {core: round(count) for core, count in _priced(turns(layout.calls)).items()}


def turns(calls: Iterable[Call]) -> Turns:
    total: Counter[str] = Counter()
    for call in calls:
        total.update(_turns(call.step, call.room))
    return dict(total)


def _priced(turns: Turns) -> dict[str, float]:
    return {
        core: sum(FITTED[core].get(name, 0) * n for name, n in turns.items()) for core in LEVELS
    }


def _turns(step: Step, room: int) -> Turns:
    match step:
        case Stencil():
            return _of_stencil(step)
        case Block():
            return _of_block(step, step.rows(room))
        case Layer():
            return _of_sparse(step, step.tile(room))
        case Move():
            return {"move": prod(step.grid.shape) * step.target.kind.itemsize}
        case Spectrum():
            frames, frame = step.target.size // step.op.bands, step.op.frame
            return {"butterfly": frames * frame * log2(frame), "band": step.target.size}
    return {type(step).__name__.lower(): step.target.size}


def _of_sparse(layer: Layer, tile: tuple[int, int]) -> Turns:
    (channels, height, width), loop = layer.shape, loop_of(layer, tile)
    tiles, sums = -(-height // tile[0]) * -(-width // tile[1]), prod(loop.sums)
    weights = tiles * int(np.count_nonzero(layer.conv.weights.values))
    kind = "padded " * bool(loop.axes)
    # Padding is skipped.
    inside = min(
        1, prod(layer.grid.shape[1:]) / prod(np.sum(layer.conv.padding, 1) + layer.grid.shape[1:])
    )
    lines = loop.sums[0] if loop.axes else sums // loop.unrolled
    return {
        "row": channels,
        "tile": channels * tiles,
        "cleared": channels * tiles * sums,
        "pooled": channels * tiles * prod(tile) * prod(layer.pool.kernel) * (layer.pool != NO_POOL),
        "output": channels * tiles * prod(tile),
        f"{kind}weight": weights,
        "placed weight": weights * (prod(layer.conv.kernel) > 1),
        f"{kind}line": weights * lines * (bool(kind) or lines > 1),
        f"{kind}multiply-add": weights * sums * inside,
    }


def _of_stencil(stencil: Stencil) -> Turns:
    channels, height, _ = stencil.shape
    bands = channels * -(-height // stencil.lines)
    return {
        "block row": channels,
        "block weight": int(np.count_nonzero(stencil.coded)),
        "stencil band": bands,
        "stencil cell": bands * prod(stencil.band),
        "stencil sum": bands * stencil.columns,
        "stencil tap": bands * stencil.columns * prod(stencil.conv.kernel),
    }


def _of_block(block: Block, rows: int) -> Turns:
    (channels, *plane), (depth, *kernel) = block.shape, block.conv.weights.values.shape[1:]
    tiles, groups = -(-prod(plane) // block.columns), block.conv.groups
    passes = tiles * prod(block.pool.kernel)
    blocks = groups * -(-block.group_rows // rows)
    gathered = block.columns * passes * (blocks if passes > 1 else groups)
    taps = channels * passes * block.matrix.shape[1]
    return {
        "block row": channels,
        "block weight": int(np.count_nonzero(block.coded)),
        "block zero": block.coded.nbytes,
        "block pass": blocks * passes,
        "column": gathered,
        "gathered run": gathered * (prod(kernel) if depth > 1 else kernel[0]),
        "gathered cell": gathered * depth * prod(kernel),
        "block sum": channels * passes * block.columns,
        "block output": channels * prod(plane),
        f"taps by {block.columns}": taps,
        "block multiply-add": passes * int(np.count_nonzero(block.matrix)) * (block.columns > 1),
        "block turn": taps / block.turn,
    }

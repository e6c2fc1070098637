"""A plan as it lies in a firmware: the stream, the table of layers, the scratch and the calls."""

from math import prod
from typing import NamedTuple

import numpy as np

from bcdl.export.footprint import narrowest
from bcdl.export.integer.layer import Layer
from bcdl.export.integer.loops import loop_of, pool_of, row_of
from bcdl.export.integer.plan import Plan
from bcdl.export.integer.steps import Step
from bcdl.export.integer.stream import encode
from bcdl.export.memory import Buffer, arrange
from bcdl.graph.weights import Array

_SHORT_INDEX = 1 << 13  # cells up to which an int of 16 bits holds every place, with room for sums


class Call(NamedTuple):
    step: Step
    kind: str
    number: int  # among the steps of its kind
    arguments: list[str]


class Table:
    """A row for each layer. Only the fields that differ between layers have `types`, and are
    stored. The others are written into the code as constants."""

    def __init__(self, rows: list[dict[str, int]]) -> None:
        self.rows = rows
        read = {
            "width": self.splits("width") or self.overhangs("height"),
            "tile_width": self.splits("width"),
            **dict.fromkeys(["height", "tile_height"], self.splits("height")),
            **dict.fromkeys(["add", "pool"], False),
        }
        columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        stored = [name for name in columns if np.ptp(columns[name]) and read.get(name, True)]
        types = {name: _field_type(columns[name]) for name in stored}
        # Narrow ones first, as a Cortex-M0 reaches only the first 32 bytes in one instruction.
        self.types = dict(sorted(types.items(), key=lambda item: item[1].itemsize))

    def uses(self, name: str) -> bool:
        return any(row[name] for row in self.rows)

    def splits(self, side: str) -> bool:
        return any(row[side] != row[f"tile_{side}"] for row in self.rows)

    def overhangs(self, side: str) -> bool:
        """Whether a last tile must move back, and make some outputs a second time."""
        return any(row[side] % row[f"tile_{side}"] for row in self.rows)


def _field_type(column: Array) -> np.dtype[np.integer]:
    """One that stays signed in C's arithmetic, even where an int has 16 bits."""
    kind = narrowest(column).dtype
    return kind if kind.itemsize == 1 else narrowest(np.append(column, -1)).dtype


class Layout:
    def __init__(self, plan: Plan) -> None:
        uses = [(*step.sources, step.target) for step in plan.steps]
        self.memory = memory = arrange(uses, [step.work for step in plan.steps])
        self.calls: list[Call] = []
        tiled = []
        for step, free in zip(plan.steps, memory.free, strict=True):
            first = step.grid.start if isinstance(step, Layer) else 0
            arguments = [self._pointer(x, first, "const ") for x in step.sources]
            arguments.append(self._pointer(step.target, step.at))
            arguments += [f"(void *)(memory + {free.start})"] * bool(step.work)
            kind = type(step).__name__.lower()
            number = sum(call.kind == kind for call in self.calls)
            self.calls.append(Call(step, kind, number, arguments))
            if isinstance(step, Layer):
                tiled.append((step, step.tile(free.size)))

        self.stream, coded = encode([layer for layer, _ in tiled])
        loops = [loop_of(layer, tile) for layer, tile in tiled]
        pools = [pool_of(layer) for layer, _ in tiled]
        self.loops = list(dict.fromkeys(loops))
        self.pools = list(dict.fromkeys(filter(None, pools)))
        self.needs_places = any(loop.axes for loop in loops)
        rows = [
            row_of(layer, tile, code)
            | {"add": self.loops.index(loop), "pool": self.pools.index(pool) if pool else -1}
            for (layer, tile), code, loop, pool in zip(tiled, coded, loops, pools, strict=True)
        ]
        # The last layer clamps nothing, so it need not make these fields differ.
        rows[-1] |= {name: rows[0][name] * (len(rows) > 1) for name in ("low", "high")}
        self.table = Table(rows)
        sizes = [buffer.nbytes for buffers in uses for buffer in buffers]
        sizes += [layer.grid.shape[0] * prod(layer.conv.span) for layer, _ in tiled]
        self.index_type = "int" if max(sizes) < _SHORT_INDEX else "int32_t"
        self.position_type = "unsigned" if len(self.stream) < 1 << 11 else "uint32_t"

    def _pointer(self, buffer: Buffer, cell: int, qualifier: str = "") -> str:
        if buffer.name:
            return f"({qualifier}void *)({buffer.name} + {cell})"
        offset = self.memory.offsets[buffer] + cell * buffer.kind.itemsize
        return f"({qualifier}void *)(memory + {offset})"

"""Steps as they lie in a firmware: the stream, the tables of layers, the scratch and the calls."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from bcdl.export import memory
from bcdl.export.footprint import narrowest
from bcdl.export.integer.blocks import Block
from bcdl.export.integer.cells import WORD
from bcdl.export.integer.layer import Layer
from bcdl.export.integer.loops import loop_of, pool_of, row_of
from bcdl.export.integer.patches import Move
from bcdl.export.integer.steps import Step
from bcdl.export.integer.stream import Streams
from bcdl.export.memory import Buffer
from bcdl.graph.build import Optimize
from bcdl.graph.weights import Array

_SHORT_INDEX = 1 << 13  # cells up to which an int of 16 bits holds every place, with room for sums


class Call(NamedTuple):
    step: Step
    kind: str
    number: int  # its row in a table, or else among the steps of its kind
    arguments: list[str]
    room: int  # bytes to work in


class Table:
    """A row for each layer. Only the fields that differ between layers have `types`, and are
    stored. The others are written into the code as constants.

    Each row points to functions, of which `shared` lists those that differ. Patches with equal
    rows share one, so `numbers` has the row of each that was given."""

    def __init__(self, rows: list[dict[str, int]], pointers: Sequence[Mapping[str, Any]]) -> None:
        entries = list(zip(rows, pointers, strict=True))
        kept = [entry for index, entry in enumerate(entries) if entries.index(entry) == index]
        self.numbers = [kept.index(entry) for entry in entries]
        rows, pointers = [row for row, _ in kept], [each for _, each in kept]
        self.rows = rows
        self.shared = {
            name: [*dict.fromkeys(row[name] for row in pointers if row[name] is not None)]
            for name in (pointers[0] if rows else ())
        }
        self.pointers = [
            [
                "0" if row[name] is None else f"{name}_{shared.index(row[name])}"
                for name, shared in self.shared.items()
                if shared
            ]
            for row in pointers
        ]
        columns = {
            name: np.array([row[name] for row in rows]) for name in (rows[0] if rows else ())
        }
        stored = [name for name in columns if np.ptp(columns[name]) and self._reads(name)]
        types = {name: _field_type(columns[name]) for name in stored}
        # Narrow ones first, as a Cortex-M0 reaches only the first 32 bytes in one instruction.
        self.types = dict(sorted(types.items(), key=lambda item: item[1].itemsize))

    def _reads(self, name: str) -> bool:
        return True

    def uses(self, name: str) -> bool:
        return any(row[name] for row in self.rows)


class SparseTable(Table):
    def _reads(self, name: str) -> bool:
        if name == "width" and self.overhangs("height"):
            return True
        side = name.removeprefix("tile_")
        return side not in ("height", "width") or self.splits(side)

    def splits(self, side: str) -> bool:
        return any(row[side] != row[f"tile_{side}"] for row in self.rows)

    def overhangs(self, side: str) -> bool:
        """Whether a last tile must move back, and make some outputs a second time."""
        return any(row[side] % row[f"tile_{side}"] for row in self.rows)


def _field_type(column: Array) -> np.dtype[np.integer]:
    """One that stays signed in C's arithmetic, even where an int has 16 bits."""
    kind = narrowest(column).dtype
    return kind if kind.itemsize == 1 else narrowest(np.append(column, -1)).dtype


def needs(steps: Sequence[Step]) -> list[int]:
    """The bytes of scratch that are in use during each."""
    return memory.needs(*_demands(steps))


def _demands(steps: Sequence[Step]) -> tuple[memory.Uses, list[int], dict[Buffer, Buffer]]:
    """With the buffer whose place each takes, if its step reads that for the last time."""
    uses = [(*step.sources, step.target) for step in steps]
    last = {buffer: step for step, buffers in zip(steps, uses, strict=True) for buffer in buffers}
    heirs: dict[Buffer, Buffer] = {}
    for step in steps:
        for x in step.overwrites:
            alike = (x.size, x.kind) == (step.target.size, step.target.kind)
            if alike and last[x] is step and not (x.name or step.target.name):
                heirs[step.target] = heirs.get(x, x)
    return uses, [step.work for step in steps], heirs


def _kind(step: Step) -> str:
    return "block" if isinstance(step, Block) else type(step).__name__.lower()


def _is_patch(step: Step) -> bool:
    return isinstance(step, Move | Layer) and bool(step.pitch)


class Layout:
    def __init__(self, steps: Sequence[Step], streams: Streams, optimize: Optimize) -> None:
        self.optimize, self.memory = optimize, memory.arrange(*_demands(steps))
        free = dict(zip(steps, self.memory.free, strict=True))
        layers = {step: span.size for step, span in free.items() if isinstance(step, Layer)}
        for layer in layers:  # patches that are alike then get equal rows
            alike = (x for x in layers if x.rescale is layer.rescale and x.shape == layer.shape)
            layers[layer] = min(map(layers.__getitem__, alike))
        self.stream, coded = streams.joined(layers)
        self.is_patched = any(map(_is_patch, layers))
        blocks = [layer for layer in layers if isinstance(layer, Block)]
        tiles = {x: x.tile(room) for x, room in layers.items() if not isinstance(x, Block)}
        rows = [coded[layer] | row_of(layer, tile) for layer, tile in tiles.items()]
        # The outputs come last. They clamp nothing, so they need not make these fields differ.
        inner = sum(layer.target.kind != WORD for layer in tiles)
        for row in rows[inner:]:
            row |= {name: rows[0][name] * (inner > 0) for name in ("low", "high")}
        loops = [{"add": loop_of(x, tile), "pool": pool_of(x)} for x, tile in tiles.items()]
        self.table = SparseTable(rows, loops)
        self.inner = len({*self.table.numbers[:inner]})
        self.loops, self.pools = (self.table.shared.get(name, []) for name in ("add", "pool"))
        self.needs_places = any(loop.axes for loop in self.loops)

        plain = {block.rescale: block.stored.ravel() for block in blocks if block.plain}
        self.blocks = Table(
            [coded[block] | block.row(layers[block]) for block in blocks],
            [x.functions | {"weights": x.rescale if x.plain else None} for x in blocks],
        )
        self.plain, self.decodes = list(plain.values()), not all(x.plain for x in blocks)
        self.weight_bytes = self.stream.nbytes + sum(weights.nbytes for weights in self.plain)
        sizes = [buffer.nbytes for step in steps for buffer in (*step.sources, step.target)]
        sizes += [layer.grid.shape[0] * prod(layer.conv.span) for layer in layers]
        sizes += [layers[block] for block in blocks] + [weights.nbytes for weights in self.plain]
        self.index_type = "int" if max(sizes) < _SHORT_INDEX else "int32_t"
        self.position_type = "unsigned" if len(self.stream) < 1 << 11 else "uint32_t"

        numbers: dict[Step, int] = dict(zip(tiles, self.table.numbers, strict=True))
        numbers |= zip(blocks, self.blocks.numbers, strict=True)
        adding = {_kind(layer) for layer in layers if layer.addend}
        self.calls: list[Call] = []
        for step, (start, room) in free.items():
            kind, sources = _kind(step), zip(step.sources, step.starts, strict=True)
            arguments = [self._pointer(x, cell, "const ") for x, cell in sources]
            arguments += ["0"] * (kind in adding and len(arguments) == 1)
            arguments.append(self._pointer(step.target, step.at))
            arguments += [f"(void *)(memory + {start})"] * bool(step.work)
            number = numbers.get(step, sum(call.kind == kind for call in self.calls))
            room = layers[step] if isinstance(step, Layer) else room
            self.calls.append(Call(step, kind, number, arguments, room))

        # Patches take many calls, and numbers in a script take a third of the flash that code does.
        self.scripted = [call for call in self.calls if _is_patch(call.step)]
        lines = (n for call in self.scripted for n in self._line(call, free[call.step].start))
        self.script = narrowest(np.fromiter(lines, int))

    def _line(self, call: Call, work: int) -> list[int]:
        step = call.step
        x, *others = map(self._offset, step.sources, step.starts)
        y = self._offset(step.target, step.at)
        if isinstance(step, Move):
            (runs, length), cell = step.grid.shape, step.target.kind.itemsize
            return [0, x, y, runs, length * cell, step.grid.pitches[0] * cell, step.pitch * cell]
        row = call.number + len(self.table.rows) * isinstance(step, Block)
        return [1 + row, x, y, work, 1 + others[0] if others else 0]

    def _offset(self, buffer: Buffer, cell: int) -> int:
        """In bytes of the scratch. The input counts on from its end."""
        return self.memory.offsets.get(buffer, self.memory.size) + cell * buffer.kind.itemsize

    def _pointer(self, buffer: Buffer, cell: int, qualifier: str = "") -> str:
        if buffer.name:
            return f"({qualifier}void *)({buffer.name} + {cell})"
        return f"({qualifier}void *)(memory + {self._offset(buffer, cell)})"

"""The flash and RAM of integer C once it is linked for a Cortex-M0 at -Os, without a compiler.

Tables and scratch are known exactly. The bytes of each piece of code, and of stack, are fitted by
scripts/fit_sizes.py to what arm-none-eabi-gcc 12.2 makes of random nets. They err on the high side,
so that budgets hold.
"""

from collections import Counter
from math import prod

from bcdl.export.integer.layout import Layout
from bcdl.export.integer.spectrum import Spectrum
from bcdl.export.integer.steps import Lookup

NOTE = (
    "Flash and RAM are estimates for a Cortex-M0 at -Os, with code and stack. "
    "Neither counts the caller's input and outputs."
)
_POINTER = 4
_NEAR = 256  # a larger number takes more than one instruction to load
_SPARE_CODE, _SPARE_STACK = 25, 14  # a byte is added for so many, for nets unlike those of the fit
# The bytes of code, and of stack.
_PIECES = {
    "columns": (16, 4),
    "far scratch": (2, 4),
    "field": (2, 0),
    "gain_bits": (16, 0),
    "group_rows": (26, 8),
    "int16 product": (19, 8),
    "layer": (20, 0),
    "lift": (0, 4),
    "lookup": (70, 0),
    "loop": (3, 0),
    "norm": (286, 0),
    "overhang height": (40, 8),
    "overhang width": (50, 0),
    "padded columns": (39, 4),
    "padded loop": (51, 0),
    "padded rows": (29, 4),
    "places": (18, 12),
    "pool": (66, 0),
    "pools": (36, 8),
    "quotient": (15, 0),
    "ragged pool": (112, 12),
    "repeats": (16, 0),
    "rows": (9, 0),
    "several layers": (56, 0),
    "signed field": (0, 24),
    "spectrum": (650, 24),
    "split height": (41, 16),
    "split width": (18, 8),
    "start": (270, 84),
    "sum": (80, 8),
    "tiles": (32, 0),
    "uint8 product": (11, 0),
    "wide pool": (114, 12),
}


def flash(layout: Layout) -> int:
    code = sum(_PIECES[piece][0] for piece in code_pieces(layout).elements())
    return sum(arrays(layout)) + code + code // _SPARE_CODE


def ram(layout: Layout) -> int:
    stack = sum(_PIECES[piece][1] for piece in stack_pieces(layout))
    return layout.memory.size + stack + stack // _SPARE_STACK


def arrays(layout: Layout) -> list[int]:
    """The bytes of each table."""
    table, steps = layout.table, [call.step for call in layout.calls]
    fields = sum(kind.itemsize for kind in table.types.values())
    row = (-(-fields // _POINTER) + 1 + bool(layout.pools)) * _POINTER
    lookups = [step.table.nbytes for step in steps if isinstance(step, Lookup)]
    sound = [s.cosines.nbytes + 2 * len(s.op.edges) for s in steps if isinstance(s, Spectrum)]
    return [layout.stream.nbytes, row * len(table.rows), *lookups, *sound]


def code_pieces(layout: Layout) -> Counter[str]:
    table = layout.table
    pieces = Counter(call.kind for call in layout.calls)
    pieces.update(
        {
            "start": 1,
            "field": len(table.types),
            "signed field": sum(kind.name in ("int8", "int16") for kind in table.types.values()),
            "several layers": len(table.rows) > 1,
            "far scratch": len(layout.calls) * (layout.memory.size >= _NEAR),
            "places": layout.needs_places,
            "pools": bool(layout.pools),
            "tiles": max(row["sums"] for row in table.rows) > 1,
            **{f"split {side}": table.splits(side) for side in ("height", "width")},
            **{f"overhang {side}": table.overhangs(side) for side in ("height", "width")},
            **{name: table.uses(name) for name in ("group_rows", "repeats", "gain_bits")},
        }
    )
    for loop in layout.loops:
        (rows, columns), (_, height, width) = loop.sums, loop.taps
        pieces["quotient"] += sum(prod(loop.taps) > n > 1 for n in {width, height * width})
        if loop.axes:
            pieces.update({"padded loop": 1, "padded rows": rows > 1, "lift": loop.zero != 0})
            pieces["padded columns"] += columns > 1
        else:
            pieces.update({"loop": 1, f"{loop.kind} product": loop.unrolled, "rows": rows > 1})
            pieces["columns"] += columns > loop.unrolled
    for pool in layout.pools:
        pieces["ragged pool" if pool.within else "pool" if pool.unrolled else "wide pool"] += 1
    return pieces


def stack_pieces(layout: Layout) -> Counter[str]:
    """Functions take turns on the stack, so only their kinds count, and not their number."""
    pieces = code_pieces(layout)
    leaves = () if pieces["tiles"] else ("loop", "uint8 product", "int16 product")  # push nothing
    return Counter(piece for piece in +pieces if piece not in leaves)

"""The flash and RAM of integer C once it is linked, without a compiler.

Tables and scratch are known exactly. The bytes of each piece of code, and of stack, are fitted by
scripts/fit_sizes.py to what arm-none-eabi-gcc 12.2 makes of random nets. They err on the high side,
so that budgets hold.
"""

import json
from collections import Counter
from math import prod
from pathlib import Path

from bcdl.export.footprint import narrowest
from bcdl.export.integer.layout import Layout, Table
from bcdl.export.integer.spectrum import Spectrum
from bcdl.export.integer.stencil import Band, Slide
from bcdl.export.integer.steps import Lookup, Resample

FITTED_PATH = Path(__file__).with_name("fitted.json")
FITTED = json.loads(FITTED_PATH.read_bytes())
# The cores that the estimates cover, and how each is compiled.
LEVELS = {"cortex-m0": "-Os", "cortex-m4": "-O2"}
CORES = {"size": ["cortex-m0"], "speed": ["cortex-m0", "cortex-m4"]}
_POINTER = 4
_NEAR = 256  # a larger number takes more than one instruction to load
# A byte is added for so many, for nets unlike those of the fit. At -O2 they differ more.
_SPARE = {"size": {"code": 25, "stack": 14}, "speed": {"code": 12, "stack": 6}}


def flash(layout: Layout) -> int:
    return sum(arrays(layout)) + _bytes(layout, "code", code_pieces(layout))


def ram(layout: Layout) -> int:
    return layout.memory.size + _bytes(layout, "stack", stack_pieces(layout))


def _bytes(layout: Layout, part: str, pieces: Counter[str]) -> int:
    fitted = sum(FITTED[layout.optimize][part].get(piece, 0) for piece in pieces.elements())
    return fitted + fitted // _SPARE[layout.optimize][part]


def arrays(layout: Layout) -> list[int]:
    """The bytes of each table."""
    found = [
        layout.stream.nbytes,
        layout.script.nbytes,
        _table(layout.table),
        _table(layout.blocks),
    ]
    for step in (call.step for call in layout.calls):
        match step:
            case Lookup():
                found.append(step.table.nbytes)
            case Spectrum():
                found.append(step.cosines.nbytes + 2 * len(step.op.edges))
            case Resample():
                shift = 8 * (not step.blends)
                found += [narrowest(x >> shift).nbytes for x in (step.rows, step.columns)]
    return found + [weights.nbytes for weights in layout.plain]


def _table(table: Table) -> int:
    words = -(-sum(kind.itemsize for kind in table.types.values()) // _POINTER)
    return sum(words + len(pointers) for pointers in table.pointers) * _POINTER


def code_pieces(layout: Layout) -> Counter[str]:
    pieces = Counter(x.kind for x in layout.calls) - Counter(x.kind for x in layout.scripted)
    pieces["far scratch"] = pieces.total() * (layout.memory.size >= _NEAR)
    pieces["patches"] = layout.is_patched
    pieces["blend"] = sum(isinstance(x.step, Resample) and x.step.blends for x in layout.calls)
    return pieces + _of_layers(layout) + _of_blocks(layout)


def _of_layers(layout: Layout) -> Counter[str]:
    if not (table := layout.table).rows:
        return Counter()
    pieces = Counter(
        {
            "start": 1,
            "field": len(table.types),
            "signed field": sum(kind.name in ("int8", "int16") for kind in table.types.values()),
            "several layers": len(table.rows) > 1,
            "places": layout.needs_places,
            "pools": bool(layout.pools),
            "tiles": max(row["sums"] for row in table.rows) > 1,
            **{f"split {side}": table.splits(side) for side in ("height", "width")},
            **{f"overhang {side}": table.overhangs(side) for side in ("height", "width")},
            **{name: table.uses(name) for name in ("group_rows", "repeats", "gain_bits")},
            **{name: table.uses(name) for name in ("addend_gain", "skip", "addend_skip")},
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


def _of_blocks(layout: Layout) -> Counter[str]:
    if not (table := layout.blocks).rows:
        return Counter()
    uses = {"decoder": layout.decodes, "block pool": table.uses("pool_height")}
    pieces = Counter({"blocks": 1, "block field": len(table.types), **uses})
    pieces["several blocks"] = len(table.rows) > 1
    pieces["block weights"] = bool(table.shared["weights"])
    for gather in table.shared["gather"]:
        if isinstance(gather, Band):
            cells = min(gather.length, gather.copied, 8)
            pieces.update(
                {"band": 1, "band cell": cells, "band zero": gather.length > gather.copied}
            )
            pieces["centred cell"] += cells * bool(gather.zero)
            continue
        (depth, height, width), padded = gather.taps, any(gather.padded)
        run = depth if depth > 1 else width
        checked = depth == 1 and gather.padded[1]
        cells = run if run <= 8 or checked else 4 + run % 4
        pieces.update({"gather": 1, "padded gather": padded, "long gather": cells < run})
        pieces["gather loop"] += (height > 1) + (depth > 1 and width > 1)
        pieces["checked cell" if checked else "padded cell" if padded else "cell"] += cells
        pieces["centred cell"] += cells * bool(gather.zero)
    for multiply in table.shared["multiply"]:
        if isinstance(multiply, Slide):
            pieces.update({"slide": 1, "slide tap": len(multiply.places)})
            continue
        pieces[f"multiply {multiply.turn} by {multiply.columns}"] += 1
        pieces["pooled multiply"] += multiply.pooled
    for finish in table.shared["finish"]:
        pieces.update({f"finish {finish.columns}": 1, "added cell": finish.adds * finish.columns})
    return pieces


def stack_pieces(layout: Layout) -> Counter[str]:
    """Functions take turns on the stack, so only their kinds count, and not their number."""
    pieces = code_pieces(layout)
    if layout.optimize == "speed":  # its frames vary too much for a finer fit to hold
        slides = (x for x in layout.blocks.shared.get("multiply", ()) if isinstance(x, Slide))
        taps = max((len(slide.places) for slide in slides), default=0)
        return Counter({"frames": 1, "patches": pieces["patches"], "spilled tap": taps})
    leaves = () if pieces["tiles"] else ("loop", "uint8 product", "int16 product")  # push nothing
    return Counter(piece for piece in +pieces if piece not in leaves)

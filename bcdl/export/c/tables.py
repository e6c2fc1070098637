"""The constant arrays of the C code."""

import numpy as np

from bcdl.export.footprint import narrowest
from bcdl.graph import ops
from bcdl.graph.weights import Array

Tables = dict[str, Array]
_MAX_GAP = 255


def tables(op: ops.Op, x: ops.Shape) -> Tables:
    """The arrays that an op reads, by name, if its first input has this shape."""
    match op:
        case ops.Layer():
            matrix = op.weights.values.reshape(len(op.weights.values), -1)
            stored = min({"values": narrowest(matrix.ravel())}, _sparse(matrix), key=_nbytes)
            return stored | _floats(step=op.weights.step, bias=op.weights.bias)
        case ops.Pooling():
            rows, columns = (narrowest(op.windows(axis, x[1 + axis]).ravel()) for axis in (0, 1))
            return {"rows": rows, "columns": columns}
        case ops.Resampling():
            arrays = {}
            for axis, name in enumerate(("row", "column")):
                low, _, share = op.taps(axis, x[1 + axis])
                arrays[f"{name}s"] = narrowest(low)
                arrays |= _floats(**{f"{name}_shares": share}) if share.any() else {}
            return arrays
        case ops.Affine():
            return _floats(scale=op.scale, shift=op.shift)
        case ops.Take() | ops.Spread():
            return {"mask": np.packbits(op.mask, bitorder="little")}
        case ops.LogMel():
            return {"edges": narrowest(op.edges)} | _floats(cosines=1 - 2 * op.window)
    return {}


def _nbytes(arrays: Tables) -> int:
    return sum(array.nbytes for array in arrays.values())


def _floats(**arrays: Array) -> Tables:
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def _sparse(matrix: Array) -> Tables:
    """Row r owns entries `starts[r]` to `starts[r + 1]`. An entry's gap is how many columns it
    lies past the entry before it, and entries of value 0 bridge what a byte cannot."""
    rows = []
    for row in matrix:
        columns = np.flatnonzero(row)
        distances = np.diff(columns, prepend=0)
        bridges = np.maximum(distances - 1, 0) // _MAX_GAP
        places = np.cumsum(bridges + 1) - 1
        gaps = np.full(len(columns) + bridges.sum(), _MAX_GAP, np.uint8)
        gaps[places] = distances - bridges * _MAX_GAP
        rows.append((gaps, row[np.cumsum(gaps, dtype=np.int64)]))
    gaps, values = (np.concatenate(parts) for parts in zip(*rows, strict=True))
    starts = np.cumsum([0, *(len(entries) for entries, _ in rows)])
    if not len(values):  # C has no empty arrays
        gaps = values = np.zeros(1, np.uint8)
    return {"values": narrowest(values), "gaps": gaps, "starts": narrowest(starts)}

"""Arrays that may be larger than memory."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from bcdl.errors import require

IN_MEMORY_BYTES = 1 << 28
_CHUNK_BYTES = 1 << 24
_LEAST_LEVELS = 32  # that float32 should tell apart within a column


def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An array to fill. A large one lives in a nameless file, which no crash leaves behind."""
    size = prod(shape) * np.dtype(dtype).itemsize
    if size <= IN_MEMORY_BYTES:
        return np.empty(shape, dtype)
    folder = tempfile.gettempdir()
    # A mapped file that outgrows its disk kills the process instead of raising.
    free = shutil.disk_usage(folder).free
    require(
        size < free,
        f"The data unpacks to {size:,} bytes, and {folder} has {free:,} free. "
        "Set TMPDIR to a folder with more room.",
    )
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=shape)


def chunks(array: np.ndarray) -> Iterator[slice]:
    """Runs of rows that are small enough to copy."""
    rows = max(1, _CHUNK_BYTES // max(1, array[:1].nbytes))
    return (slice(start, start + rows) for start in range(0, len(array), rows))


def cast(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """`array` as one contiguous block of `dtype`."""
    if array.dtype == dtype and array.flags.c_contiguous:
        return array
    result = allocate(array.shape, dtype)
    with np.errstate(over="ignore"):  # `check_finite` names the row
        for rows in chunks(array):
            result[rows] = array[rows]
    return result


def check_numeric(name: str, array: np.ndarray) -> None:
    require(
        array.dtype.kind in "biuf",
        f"{name} holds values of type {array.dtype}. Save it as real numbers.",
    )
    require(array.ndim and array.size, f"{name} holds no examples: its shape is {array.shape}.")


def check_finite(name: str, array: np.ndarray) -> None:
    for rows in chunks(array):
        finite = np.isfinite(array[rows]).all(tuple(range(1, array.ndim)))
        require(
            finite.all(),
            f"{name}[{rows.start + finite.argmin()}] holds NaN, infinity or a value too large "
            "for float32. Fill such values in, or drop those examples.",
        )


def check_resolution(columns: Iterable[tuple[str | int, np.ndarray]]) -> None:
    """Refuses a column whose values lie too close together, for their size, for float32."""
    for name, values in columns:
        low, high = float(values.min()), float(values.max())
        close = 0 < high - low < _LEAST_LEVELS * np.spacing(np.float32(max(-low, high)))
        require(
            not close or (values.astype(np.float32) == values).all(),
            f"Inputs are float32, which loses the differences within column {name!r}. "
            "Subtract the large part that the values share, or leave the column out.",
        )

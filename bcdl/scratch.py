"""Arrays that wait on disk, so that memory need not grow with a model's depth."""

import ctypes
import sys
import tempfile
import weakref
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bcdl.errors import BcdlError

# glibc keeps freed memory wherever a small object lies beyond it, which adds up block by block.
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_TRIM_AFTER_BYTES = 1 << 25


class Scratch:
    """One temporary file. It has no name, so even a kill leaves nothing behind."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self._end = self._untrimmed = 0
        self._free: dict[int, list[int]] = defaultdict(list)  # starts, by the length of the room

    def put(self, array: NDArray[Any]) -> "Stowed":
        """The room is used again once the result is dropped."""
        room = 1 << (array.nbytes - 1).bit_length()  # what is never written takes no disk
        free = self._free[room]
        if not free:
            free.append(self._end)
            self._end += room
        stowed = Stowed(self, free.pop(), array.shape, array.dtype)
        weakref.finalize(stowed, free.append, stowed.start)
        try:
            self.file.seek(stowed.start)
            self.file.write(np.ascontiguousarray(array).data)
            self.file.flush()
        except OSError as error:
            raise BcdlError(
                f"Cannot write to {tempfile.gettempdir()}: {error.strerror}. A large model's "
                "weights and activations wait there. Set TMPDIR to a disk with more room, or "
                "give fewer inputs."
            ) from error
        self._untrimmed += array.nbytes
        if _TRIM and self._untrimmed > _TRIM_AFTER_BYTES:
            self._untrimmed = 0
            _TRIM(0)
        return stowed


class Stowed:
    """Each call reads the array anew."""

    def __init__(self, scratch: Scratch, start: int, shape: tuple[int, ...], dtype: Any) -> None:
        self.scratch, self.start, self.shape, self.dtype = scratch, start, shape, dtype

    def __call__(self) -> NDArray[Any]:
        array = np.empty(self.shape, self.dtype)
        self.scratch.file.seek(self.start)
        self.scratch.file.readinto(array.data)
        return array

"""Activations that wait on disk, where memory has no room for them."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import saved_tensors_hooks

from bcdl.capture.calls import tensors_in
from bcdl.capture.paged import Paged, on_disk, stowed, stowed_memory
from bcdl.compression.calibrate.uses import address
from bcdl.scratch import Scratch

_SAVED_BYTES = 1 << 26  # of what a backward pass needs
_SLIGHT_BYTES = 1 << 14  # are not worth a write


def room(device: torch.device, least: int) -> int:
    """The bytes of activations that stay. A CPU's other memory caches the disk anyway."""
    return max(least, torch.cuda.mem_get_info(device)[0] // 3) if device.type == "cuda" else least


def saving_to(scratch: Scratch | None) -> AbstractContextManager[Any]:
    """Inside, what autograd saves goes to disk once there is no room."""
    held = 0

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        nonlocal held
        if storages_in(tensor) and tensor.nbytes > _SLIGHT_BYTES:
            held += tensor.nbytes
            if held > room(tensor.device, _SAVED_BYTES):
                return cast(Paged, stowed(tensor, scratch)).read
        return tensor.detach().detach

    return saved_tensors_hooks(pack, lambda read: read()) if scratch else nullcontext()


def storages_in(value: Any) -> set[UntypedStorage]:
    tensors = (x for x in tensors_in(value) if not isinstance(x, Paged) and address(x) is not None)
    return {tensor.untyped_storage() for tensor in tensors}


class Spill:
    """Empties storages, and fills them again. Their tensors must not be touched in between."""

    def __init__(self) -> None:
        self._away: WeakKeyDictionary[UntypedStorage, Callable[[], Tensor]] = WeakKeyDictionary()

    @cached_property
    def _scratch(self) -> Scratch:
        return Scratch()

    def out(self, storages: Iterable[UntypedStorage]) -> None:
        for storage in storages:
            if storage.nbytes() > _SLIGHT_BYTES and storage.resizable():
                self._away[storage] = stowed_memory(storage, self._scratch)
                storage.resize_(0)

    def back(self, storages: Iterable[UntypedStorage]) -> None:
        for storage in storages:
            if read := self._away.pop(storage, None):
                memory = read().untyped_storage()
                storage.resize_(memory.nbytes()).copy_(memory)

    def readable(self, tensor: Tensor) -> Tensor:
        """The same values, in a tensor that may be touched."""
        read = next(filter(None, map(self._away.get, storages_in(tensor))), None)
        return on_disk(tensor, read) if read else tensor

"""Tensors that take no memory until an op reads them.

A model of these runs forwards and backwards as it is. Its weights stay where they are, in their own
type, and only those in use are in float32 on the device.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from bcdl.methods.products import fast_linear
from bcdl.scratch import Scratch
from bcdl.torch_internals import Hollow, map_leaves, written_by

_RECENT = 4  # pages that a model keeps, as each batch in turn uses the same few
_MM, _ADDMM, _RETYPE = (
    torch.ops.aten.mm.default,
    torch.ops.aten.addmm.default,
    torch.ops.aten.view.dtype,
)


class Page:
    """The memory behind a paged tensor and its views."""

    def __init__(self, fetch: Callable[[], Tensor], keep: "Keep | None" = None) -> None:
        self.fetch, self._keep = fetch, keep
        self.changed: Tensor | None = None

    def read(self) -> Tensor:
        if self.changed is not None:
            return self.changed
        return self._keep(self.fetch) if self._keep else self.fetch()

    def write(self) -> Tensor:
        """What is changed in place cannot be fetched again, and so stays in memory."""
        if self.changed is None:
            self.changed = self.read().clone()
        return self.changed


Keep = Callable[[Callable[[], Tensor]], Tensor]


def recent() -> Keep:
    """For the pages of one model."""
    return lru_cache(_RECENT)(lambda fetch: fetch())


class Paged(Hollow):
    page: Page

    @classmethod
    def of(cls, page: Page, layout: Tensor, device: torch.device) -> "Paged":
        """`layout` gives the type, and the place in the page's memory."""
        paged = cls.like(layout, device)
        paged.page = page
        return paged

    def within(self, memory: Tensor) -> Tensor:
        start = memory.storage_offset() + self.storage_offset()
        return memory.as_strided(self.shape, self.stride(), start)

    def refill(self, fetch: Callable[[], Tensor]) -> None:
        """Its views change with it."""
        self.page.fetch, self.page.changed = _fitted(fetch, self.dtype, self.device), None

    def read(self) -> Tensor:
        """As an ordinary tensor, which must not be changed."""
        return self.within(self.page.read())

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    @classmethod
    def dispatch(cls, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        first = args[0]
        if op.is_view and op is not _RETYPE:  # autograd saves views, which must stay empty too
            length = (
                first.storage_offset()
                + 1
                + sum(
                    max(side - 1, 0) * stride
                    for side, stride in zip(first.shape, first.stride(), strict=True)
                )
            )
            layout = first.within(torch.empty(length, dtype=first.dtype, device="meta"))
            views = op(layout, *args[1:], **kwargs)
            return map_leaves(Tensor, lambda x: cls.of(first.page, x, first.device), views)
        for changed in written_by(op, args, kwargs):
            if isinstance(changed, Paged):
                changed.page.write()
        args, kwargs = map_leaves(Paged, Paged.read, (args, kwargs))
        if op is _MM:
            return fast_linear(args[0], args[1].T)
        if op is _ADDMM and not kwargs and args[0].shape == args[2].shape[1:]:
            return fast_linear(args[1], args[2].T, args[0])
        return op(*args, **kwargs)


def paged(
    fetch: Callable[[], Tensor],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    keep: Keep | None = None,
) -> Paged:
    """What `fetch` gives, in this type and on this device."""
    layout = torch.empty(shape, dtype=dtype, device="meta")
    return Paged.of(Page(_fitted(fetch, dtype, device), keep), layout, device)


def _fitted(
    fetch: Callable[[], Tensor], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    return lambda: fetch().to(device).to(dtype).contiguous()


def stowed_memory(storage: UntypedStorage, scratch: Scratch) -> Callable[[], Tensor]:
    """A way to get its bytes back, on the CPU."""
    memory = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    read = scratch.put(memory.to("cpu", copy=True).numpy())  # numpy would lock the storage's size
    return lambda: torch.from_numpy(read())


def on_disk(tensor: Tensor, memory: Callable[[], Tensor]) -> Paged:
    """The same tensor, read from its stowed `memory`."""
    dtype, device = tensor.dtype, tensor.device
    return Paged.of(Page(lambda: memory().to(device).view(dtype)), tensor, device)


def stowed(tensor: Tensor, scratch: Scratch | None) -> Tensor:
    """A copy that waits on disk, or without a `scratch`, the tensor itself."""
    if scratch is None or not tensor.numel():
        return tensor
    tensor = tensor.detach()
    if tensor.untyped_storage().nbytes() > tensor.nbytes:
        tensor = tensor.clone()
    return on_disk(tensor, stowed_memory(tensor.untyped_storage(), scratch))

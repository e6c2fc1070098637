"""Examples that batches are drawn from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bcdl.errors import require
from bcdl.graph.program import Signature

_SPLIT_SEED = 0  # not the job's seed: every job must hold out the same examples
_DEVICE_BYTES = 1 << 31  # larger inputs stay where they are, and move a batch at a time
BATCH_FLOATS = 1 << 18  # of input, in evaluation; feature maps are tens of times larger

Augment = Callable[[Any], Any]  # changes a batch's inputs at random


class Source(ABC):
    """Some `rows` of a store of examples. A position counts within those rows."""

    rows: Tensor
    augment: Augment | None  # only `training_batch` applies it

    @abstractmethod
    def batch(self, positions: Tensor | slice) -> tuple[Any, Any]:
        """Inputs as a net takes them, and their targets, or None if there are none."""

    @abstractmethod
    def subset(self, positions: Tensor | slice) -> Self: ...

    @property
    @abstractmethod
    def labels(self) -> Tensor | None:
        """All targets, if they have one shape."""

    @property
    @abstractmethod
    def batch_size(self) -> int:
        """How many examples to evaluate at once."""

    @property
    def labelled(self) -> bool:
        return self.batch(slice(0, 1))[1] is not None

    def in_batches_of_at_most(self, size: int) -> Self:
        return replace(self, size=min(size, self.batch_size))  # type: ignore[type-var]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def device(self) -> torch.device:
        """Where batches arrive."""
        return self.rows.device

    def training_batch(self, positions: Tensor) -> tuple[Any, Any]:
        x, y = self.batch(positions)
        return (self.augment(x) if self.augment else x), y

    def stored(self, inputs: Any) -> Any:
        """A batch's inputs in the form that `as_stored` gives them."""
        return inputs

    def as_stored(self) -> Self:
        """The same examples, with batches as a program takes them: unscaled, axes unmoved."""
        return self

    def split(self, order: Tensor, size: int) -> list[Tensor]:
        """Batches of these positions. A last one of one example, which BatchNorm refuses, joins
        the one before."""
        return list(order.tensor_split(list(range(size, len(order) - (size > 1), size))))

    def in_order(self, size: int | None = None) -> list[Tensor]:
        return self.split(torch.arange(len(self), device=self.device), size or self.batch_size)

    def batches(self, size: int | None = None) -> Iterator[tuple[Any, Any]]:
        return map(self.batch, self.in_order(size))

    def at_most(self, count: int) -> Self:
        """Evenly spaced, as files are often sorted by class."""
        return self.subset(slice(0, None, -(-len(self) // count)))

    def hold_out(self, size: float) -> tuple[Self, Self]:
        """The rest, and a fixed random part: `size` examples, or that share if it is below 1."""
        count = max(1, round(size * len(self))) if 0 < size < 1 else int(size)
        require(
            0 < count < len(self),
            f"Cannot hold out {size} of {len(self)} examples. "
            f"Give a share between 0 and 1, or a count below {len(self)}.",
        )
        # RandomState's stream is frozen, so the split outlives numpy and torch versions.
        order = torch.from_numpy(np.random.RandomState(_SPLIT_SEED).permutation(len(self)))
        return self.subset(order[count:].sort().values), self.subset(order[:count].sort().values)


@dataclass(frozen=True, eq=False)
class Examples(Source):
    """`inputs` hold the values as stored, and may be backed by a file larger than memory."""

    inputs: Tensor
    targets: Tensor | None
    rows: Tensor
    signature: Signature
    channels_last: bool = False  # how batches of images lie in memory; their shape is the same
    augment: Augment | None = None
    integers: bool = False  # batches are int64, as token ids must be
    size: int | None = None  # of a batch in evaluation, if not the usual

    @classmethod
    def whole(
        cls, inputs: Tensor, targets: Tensor | None, signature: Signature | None = None
    ) -> "Examples":
        signature = signature or Signature(tuple(inputs.shape[1:]))
        device = (inputs if targets is None else targets).device
        return cls(inputs, targets, torch.arange(len(inputs), device=device), signature)

    @property
    def labels(self) -> Tensor | None:
        return None if self.targets is None else self.targets[self.rows]

    @property
    def batch_size(self) -> int:
        return self.size or max(8, BATCH_FLOATS // prod(self.signature.shape))

    def to(self, device: torch.device) -> "Examples":
        inputs = self.inputs.to(device) if self.inputs.nbytes <= _DEVICE_BYTES else self.inputs
        targets = None if self.targets is None else self.targets.to(device)
        return replace(self, inputs=inputs, targets=targets, rows=self.rows.to(device))

    def subset(self, positions: Tensor | slice) -> "Examples":
        return replace(self, rows=self.rows[positions])

    def as_stored(self) -> "Examples":
        return replace(self, signature=Signature(self.signature.shape))

    def stored(self, inputs: Tensor) -> Tensor:
        x = inputs
        if self.signature.pixels:
            x = torch.cat([(part - shift) / scale for part, (scale, shift) in self._scaled(x)], 1)
        x = x.movedim(1, -1) if self.signature.layout == "channels_last" else x
        return x.reshape(len(x), *self.signature.shape)

    def training_batch(self, positions: Tensor) -> tuple[Tensor, Any]:
        x, y = super().training_batch(positions)
        return (x.to(memory_format=torch.channels_last) if self.channels_last else x), y

    def batch(self, positions: Tensor | slice) -> tuple[Tensor, Any]:
        """Floats, scaled and with their channels first, unless they are `integers`."""
        rows = self.rows[positions]
        x = self.inputs.index_select(0, rows.to(self.inputs.device)).to(self.device)
        x = x.long() if self.integers else x.float()
        if self.signature.layout == "grey":
            x = x.unsqueeze(1)
        elif self.signature.layout == "channels_last":
            x = x.movedim(-1, 1).contiguous()  # a user's net may call `view`
        for part, (scale, shift) in self._scaled(x) if self.signature.pixels else ():
            part.mul_(scale).add_(shift)
        if self.channels_last:
            x = x.to(memory_format=torch.channels_last)
        return x, None if self.targets is None else self.targets.index_select(0, rows)

    def _scaled(self, x: Tensor) -> Iterator[tuple[Tensor, tuple[float, float]]]:
        """The channels of a batch of pixels, with their scale and shift."""
        return zip(x.chunk(len(self.signature.scaling), 1), self.signature.scaling, strict=True)

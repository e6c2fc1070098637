"""Examples as tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from bcdl.errors import require
from bcdl.graph.program import PIXEL_SCALE, PIXEL_SHIFT, Signature

_SPLIT_SEED = 0  # not the job's seed: every job must hold out the same examples
_DEVICE_BYTES = 1 << 31  # larger inputs stay where they are, and move a batch at a time


@dataclass(frozen=True, eq=False)
class Examples:
    """The chosen `rows` of `inputs` and `targets`.

    `inputs` hold the values as stored, and may be backed by a file larger than memory.
    """

    inputs: Tensor
    targets: Tensor
    rows: Tensor
    signature: Signature
    channels_last: bool = False  # how batches of images lie in memory; their shape is the same

    @classmethod
    def whole(
        cls, inputs: Tensor, targets: Tensor, signature: Signature | None = None
    ) -> "Examples":
        signature = signature or Signature(tuple(inputs.shape[1:]))
        return cls(inputs, targets, torch.arange(len(inputs), device=targets.device), signature)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def device(self) -> torch.device:
        """Where batches arrive."""
        return self.rows.device

    @property
    def labels(self) -> Tensor:
        return self.targets[self.rows]

    def to(self, device: torch.device) -> "Examples":
        inputs = self.inputs.to(device) if self.inputs.nbytes <= _DEVICE_BYTES else self.inputs
        return replace(
            self, inputs=inputs, targets=self.targets.to(device), rows=self.rows.to(device)
        )

    def subset(self, positions: Tensor | slice) -> "Examples":
        return replace(self, rows=self.rows[positions])

    def as_stored(self) -> "Examples":
        """The same examples, with batches as a program takes them: unscaled, axes unmoved."""
        return replace(self, signature=Signature(self.signature.shape))

    def batch(self, positions: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Float inputs, scaled and with channels first as a net takes them, and their targets."""
        rows = self.rows[positions]
        x = self.inputs.index_select(0, rows.to(self.inputs.device)).to(self.device).float()
        if self.signature.pixels:
            x = x.mul_(PIXEL_SCALE).add_(PIXEL_SHIFT)
        if self.signature.layout == "grey":
            x = x.unsqueeze(1)
        elif self.signature.layout == "channels_last":
            x = x.movedim(-1, 1).contiguous()  # a user's net may call `view`
        if self.channels_last:
            x = x.to(memory_format=torch.channels_last)
        return x, self.targets.index_select(0, rows)

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        return (self.batch(slice(start, start + size)) for start in range(0, len(self), size))

    def hold_out(self, size: float) -> tuple["Examples", "Examples"]:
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

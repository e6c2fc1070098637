"""The three splits of a data set."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from bcdl.data.examples import Examples
from bcdl.graph.ops import LogMel, Shape
from bcdl.graph.program import Signature
from bcdl.tasks.task import Task


@dataclass(frozen=True, eq=False)
class Dataset:
    """Targets are class numbers from 0, or else a row of floats for each example."""

    train: Examples
    val: Examples
    test: Examples
    task: Task
    outputs: int  # that a net needs; 0 if the data has no labels, and the user did not say
    fingerprint: str  # changes whenever the data does
    notes: tuple[str, ...] = ()  # what the user should know about how the data was read
    front_end: LogMel | None = None  # what sound goes through before it reaches a net

    @property
    def signature(self) -> Signature:
        return self.train.signature

    @property
    def labelled(self) -> bool:
        """If not, every batch's targets are None, and `task` is only what the user asked for."""
        return self.train.targets is not None

    @property
    def is_table(self) -> bool:
        """Whether an example is a row of features."""
        return len(self.net_shape) == 1 and not self.signature.pixels

    @property
    def net_shape(self) -> Shape:
        """Of an example as a net gets it, which for sound is (bands, frames)."""
        shape = self.signature.net_shape
        return self.front_end.shape(shape)[::2] if self.front_end else shape

    def with_splits(self, **changes: Any) -> "Dataset":
        """With these fields of all three splits changed."""
        train, val, test = (replace(part, **changes) for part in (self.train, self.val, self.test))
        return replace(self, train=train, val=val, test=test)

    def to(self, device: torch.device) -> "Dataset":
        """Splits that are rows of the same tensors share one copy of them."""
        moved: dict[tuple[int, int], Examples] = {}
        parts = []
        for part in (self.train, self.val, self.test):
            key = (id(part.inputs), id(part.targets))
            whole = moved[key] = moved[key] if key in moved else part.to(device)
            rows = part.rows.to(device)
            parts.append(replace(part, inputs=whole.inputs, targets=whole.targets, rows=rows))
        return replace(self, train=parts[0], val=parts[1], test=parts[2])

"""The three splits of a data set."""

from dataclasses import dataclass, replace

import torch

from bcdl.data.examples import Examples
from bcdl.graph.program import Signature
from bcdl.tasks.task import Task


@dataclass(frozen=True, eq=False)
class Dataset:
    """Targets are class numbers from 0, or else a row of floats for each example."""

    train: Examples
    val: Examples
    test: Examples
    task: Task
    outputs: int  # that a net needs
    fingerprint: str  # changes whenever the data does

    @property
    def signature(self) -> Signature:
        return self.train.signature

    def to(self, device: torch.device) -> "Dataset":
        train, val, test = (part.to(device) for part in (self.train, self.val, self.test))
        return replace(self, train=train, val=val, test=test)

"""Examples that arrive in batches. They pass through once, and beyond a limit wait on disk."""

import tempfile
import weakref
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bcdl.capture.calls import map_tensors, tensors_in
from bcdl.data.examples import Augment, Source
from bcdl.errors import BcdlError

_IN_MEMORY_BYTES = 1 << 26


class Spool:
    """Each example is a record of bytes. Its *layout* is a nesting of tensors without the batch
    axis, and may differ from the next one's, as texts do in length."""

    def __init__(self) -> None:
        self.file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.layouts: list[Any] = []
        self.layout_of, self.starts = array("q"), array("q")
        self._numbers: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self.starts)

    def append(self, batch: Any) -> None:
        """Every tensor of `batch` has a row for each example."""
        layout = map_tensors(lambda x: x.new_empty(x.shape[1:], device="meta"), batch)
        number = self._numbers.setdefault(repr(layout), len(self.layouts))
        self.layouts += [layout][: number == len(self.layouts)]
        parts = (x.cpu().contiguous().view(-1) for x in tensors_in(batch))
        count = len(next(tensors_in(batch)))
        records = torch.cat([part.view(torch.uint8).view(count, -1) for part in parts], 1).numpy()
        start = self.file.seek(0, 2)
        try:
            self.file.write(records.data)
        except OSError as error:
            raise BcdlError(
                f"The data does not fit in {tempfile.gettempdir()}: {error.strerror}. "
                "Give less of it, or set TMPDIR to a folder with more room."
            ) from error
        self.starts.extend(range(start, start + records.size, records.shape[1]))
        self.layout_of.extend([number] * count)

    def read(self, rows: list[int]) -> Any:
        """These examples as a batch. They have one layout."""
        layout = self.layouts[self.layout_of[rows[0]]]
        sizes = [x.nbytes for x in tensors_in(layout)]
        records = np.empty((len(rows), sum(sizes)), np.uint8)
        for record, row in zip(records, rows, strict=True):
            self.file.seek(self.starts[row])
            self.file.readinto(record.data)
        parts = iter(torch.from_numpy(records).split(sizes, 1))
        return map_tensors(
            lambda x: next(parts).flatten().clone().view(x.dtype).view(-1, *x.shape), layout
        )


@dataclass(frozen=True, eq=False)
class Spooled(Source):
    inputs: Spool
    targets: Spool  # empty without labels
    rows: Tensor
    dtypes: list[torch.dtype]  # that the model takes, for each input tensor
    size: int
    augment: Augment | None = None

    @classmethod
    def of(
        cls, batches: Iterable[tuple[Any, Tensor | None]], example: Any, batch_size: int
    ) -> "Spooled":
        """Batches will have the types of `example`, and arrive on its device."""
        inputs, targets = Spool(), Spool()
        for x, y in batches:
            inputs.append(x)
            if y is not None:
                targets.append(y)
        tensors = list(tensors_in(example))
        rows = torch.arange(len(inputs), device=tensors[0].device)
        return cls(inputs, targets, rows, [x.dtype for x in tensors], batch_size)

    @property
    def labels(self) -> Tensor | None:
        if len(self.targets.layouts) != 1:
            return None
        return self.targets.read(self.rows.tolist()).to(self.device)

    @property
    def batch_size(self) -> int:
        return self.size

    def subset(self, positions: Tensor | slice) -> "Spooled":
        return replace(self, rows=self.rows[positions])

    def split(self, order: Tensor, size: int) -> list[Tensor]:
        """Each batch has one layout. They come in the order of their first examples."""
        alike = defaultdict(list)
        for turn, row in enumerate(self.rows[order].tolist()):
            of_targets = self.targets.layout_of[row] if len(self.targets) else 0
            alike[self.inputs.layout_of[row], of_targets].append(turn)
        turns = [
            part for each in alike.values() for part in Source.split(self, torch.tensor(each), size)
        ]
        return [order[part] for part in sorted(turns, key=lambda part: int(part[0]))]

    def batch(self, positions: Tensor | slice) -> tuple[Any, Tensor | None]:
        rows, dtypes = self.rows[positions].tolist(), iter(self.dtypes)
        inputs = map_tensors(lambda x: x.to(self.device, next(dtypes)), self.inputs.read(rows))
        return inputs, self.targets.read(rows).to(self.device) if len(self.targets) else None

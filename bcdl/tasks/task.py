"""What a model predicts, and how its outputs become answers."""

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from bcdl.tasks import Kind

Outputs = TypeVar("Outputs", bound=Any)  # a numpy array or a torch tensor, with the batch first

IGNORED = -100  # a class target that counts for nothing, as in torch's losses
LEAST_ODDS = 1e-7  # the resolution of a float32 probability near 1


@dataclass(frozen=True)
class Task:
    """`classification` has an output for each class, `binary` one output for two classes,
    `multilabel` one for each yes-or-no label, and `regression` one for each quantity. An
    `embedding` is a vector whose direction counts.

    Attributes:
        kind: One of those five.
        names: Of the classes, labels or quantities; empty if they go by number.
        probabilities: Whether the model ends in a softmax or a sigmoid.
        last_axis: With answers at many positions: (tokens, classes), and not (classes, ...).
    """

    kind: Kind = "classification"
    names: tuple[str, ...] = ()
    probabilities: bool = False
    last_axis: bool = False

    @property
    def has_classes(self) -> bool:
        """Whether a target is one class number."""
        return self.kind in ("classification", "binary")

    @property
    def has_quantities(self) -> bool:
        """Whether the outputs are used as they are, and say no class or label."""
        return self.kind in ("regression", "embedding")

    def named(self, outputs: int) -> tuple[str, ...]:
        """The names, for a model with this many outputs at each position."""
        return self.names or tuple(map(str, range(2 if self.kind == "binary" else outputs)))

    def width(self, shape: tuple[int, ...]) -> int:
        """The outputs at each position, in one example's output of this shape."""
        if self.kind == "binary" or not shape:
            return 1
        return shape[-1 if self.last_axis else 0]

    def rows(self, outputs: Outputs) -> Outputs:
        """A row of outputs for each position of each example."""
        width = self.width(tuple(outputs.shape[1:]))
        if not self.last_axis and width > 1 and outputs.ndim > 2:
            outputs = outputs.reshape(len(outputs), width, -1).swapaxes(1, 2)
        return outputs.reshape(-1, width)

    def target_rows(self, targets: Outputs, outputs: Outputs) -> Outputs:
        """The targets in the order of `rows`. Classes may also come as one-hot rows."""
        if self.kind == "classification" and targets.shape == outputs.shape:
            return self.rows(targets).argmax(1)
        if self.has_classes:
            return targets.reshape(-1)
        return self.rows(targets.reshape(outputs.shape))

    def log_chances(self, outputs: NDArray[Any]) -> NDArray[Any]:
        """Log-probabilities, with the classes last. A label's two classes are no and yes."""
        rows = self.rows(outputs)
        if self.kind != "classification":
            rows = rows[..., None] if self.kind == "multilabel" else rows
            rows = np.concatenate([self.probabilities * (1 - rows), rows], -1)
        if self.probabilities:
            rows = np.log(rows.clip(np.finfo(np.float32).tiny))
        rows = rows - rows.max(-1, keepdims=True)
        return rows - np.log(np.exp(rows).sum(-1, keepdims=True))

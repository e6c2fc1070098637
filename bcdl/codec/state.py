"""A weights-only file's content: the tensors of a state dict, and no graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple

import numpy as np

from bcdl.graph.weights import Array, Weights
from bcdl.tasks.task import Task

# torch's names, with the bytes of one number. The file stores a position in this list: append only.
DTYPES = {
    **{"float32": 4, "float16": 2, "bfloat16": 2, "float64": 8},
    **{"int64": 8, "int32": 4, "int16": 2, "int8": 1, "uint8": 1, "bool": 1},
    **{"complex64": 8, "complex128": 16, "uint16": 2, "uint32": 4, "uint64": 8},
}
FLOATS = tuple(DTYPES)[:4]
LARGE = 1 << 25  # weights; with more, only the tensors in use are held in full
GRAPH = "graph.onnx"  # the attachment that `runtime=onnx` adds


class Entry(NamedTuple):
    """One tensor. Tied weights are one tensor with several names."""

    names: tuple[str, ...]
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype]


class Rounded(NamedTuple):
    """A weight with its bias, if it has one. A row of `weights` is one output's, so where the
    module keeps its inputs first, the first two axes are `transposed`."""

    weight: Entry
    bias: Entry | None
    transposed: bool
    weights: Weights

    @property
    def entries(self) -> list[Entry]:
        return [self.weight, self.bias] if self.bias else [self.weight]


@dataclass(frozen=True, eq=False)
class State:
    layers: dict[str, Rounded]  # by the weight's first name
    exact: dict[Entry, bytes]  # every other tensor, as it lies in memory
    task: Task | None = None
    attachments: Mapping[str, bytes] = field(default_factory=dict)  # by plain file names

    @property
    def entries(self) -> list[Entry]:
        return [*(entry for layer in self.layers.values() for entry in layer.entries), *self.exact]

    @property
    def is_large(self) -> bool:
        return sum(layer.weights.size for layer in self.layers.values()) > LARGE

    def with_weights(self, weights: Mapping[str, Weights]) -> "State":
        changed = {key: self.layers[key]._replace(weights=new) for key, new in weights.items()}
        return replace(self, layers=self.layers | changed)


def array_of(entry: Entry, content: bytes) -> Array:
    """A tensor that is kept exactly, without torch. Floats become float32."""
    if entry.dtype == "bfloat16":
        values = (np.frombuffer(content, "<u2").astype(np.uint32) << 16).view(np.float32)
    else:
        values = np.frombuffer(content, entry.dtype, prod(entry.shape))
    return values.reshape(entry.shape).astype("f4" if values.dtype.kind == "f" else values.dtype)

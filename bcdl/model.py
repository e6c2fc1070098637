"""A compressed model, as users hold it."""

from math import prod
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bcdl.codec import file
from bcdl.errors import FormatError, require
from bcdl.graph import interpreter
from bcdl.graph.limits import MAX_FILE_BYTES
from bcdl.storage import write_atomically

if TYPE_CHECKING:
    from torch import nn


class CompressedModel:
    """The bytes of a `.bcdl` file, decoded. What it predicts is what the file predicts."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self.program = file.decode(content).model

    @property
    def nbytes(self) -> int:
        """The length of the file."""
        return len(self.content)

    @property
    def macs(self) -> int:
        """Multiply-adds for one example."""
        return self.program.macs

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one example."""
        return self.program.signature.shape

    @property
    def class_names(self) -> tuple[str, ...]:
        """One name for each output: its number, unless the data set named it."""
        outputs = prod(self.program.output_shape[:1])
        return self.program.output_names or tuple(map(str, range(outputs)))

    def predict(self, x: ArrayLike) -> NDArray[np.float32]:
        """Logits for a batch of examples. Each may also be flat, or have extra axes of size 1."""
        batch = np.asarray(x, dtype=np.float32)
        shape = self.input_shape
        given = [n for n in batch.shape[1:] if n != 1]
        require(
            batch.ndim and given in ([n for n in shape if n != 1], [prod(shape)]),
            f"This model takes a batch of shape ({', '.join(map(str, ('N', *shape)))}), "
            f"not {batch.shape}. For a single example, pass x[None].",
        )
        return interpreter.predict(self.program, batch.reshape(len(batch), *shape))

    def save(self, path: str | PathLike[str]) -> None:
        write_atomically(Path(path), self.content)

    def to_torch(self) -> "nn.Module":
        """A module that takes what `predict` takes, as a float tensor."""
        from bcdl.capture.module import ProgramModule

        return ProgramModule(self.program).eval()

    def __repr__(self) -> str:
        return (
            f"CompressedModel({self.nbytes:,} bytes, {self.macs:,} multiply-adds, "
            f"{self.input_shape} -> {self.program.output_shape})"
        )


def load(path: str | PathLike[str]) -> CompressedModel:
    """Opens a `.bcdl` file. It needs numpy alone, and runs no code from the file."""
    path = Path(path)
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise FormatError(f"It is longer than the format's limit of {MAX_FILE_BYTES:,} bytes.")
        return CompressedModel(path.read_bytes())
    except FormatError as error:
        raise FormatError(f"Cannot open {path}. {error}") from error

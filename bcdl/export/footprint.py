"""What an export wrote, and the memory that it takes to run."""

from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bcdl.graph.program import Program
from bcdl.graph.weights import Array
from bcdl.storage import write_atomically


class Footprint(NamedTuple):
    """`flash` and `ram` are bytes. `note` says what each counts, and which is an estimate."""

    files: list[Path]
    flash: int
    ram: int
    note: str


def narrowest(integers: Array) -> Array:
    """The same integers in the smallest type that holds them all."""
    low, high = int(integers.min(initial=0)), int(integers.max(initial=0))
    # A signed type holds `high` exactly when it holds `-high - 1`.
    return integers.astype(np.min_scalar_type(min(low, -high - 1) if low < 0 else high))


def write_files(folder: Path, contents: Mapping[str, bytes | str]) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        write_atomically(folder / name, content)
    return [folder / name for name in contents]


def write_for_runtime(program: Program, path: Path, content: bytes) -> Footprint:
    """Writes a model whose memory is planned by its runtime, so that RAM is an estimate."""
    parameters = sum(
        op.weights.values.size + op.weights.bias.size for op in program.layers.values()
    )
    sizes = [prod(shape) for shape in program.shapes]
    peak = live = sizes[0]
    for index, (_, inputs) in enumerate(program.nodes):
        live += sizes[index + 1]
        peak = max(peak, live)
        live -= sum(sizes[value] for value in set(inputs) if program.last_reader[value] == index)
    return Footprint(
        write_files(path.parent, {path.name: content}),
        flash=len(content),
        ram=4 * (parameters + peak),
        note="Flash is the file's length. RAM is an estimate: float weights and the activations "
        "of one example. Neither counts the runtime.",
    )

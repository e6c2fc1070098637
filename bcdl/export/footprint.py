"""What an export wrote, and the memory that it takes to run."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bcdl.graph.ops import Shape
from bcdl.graph.program import Program
from bcdl.graph.weights import Array
from bcdl.storage import write_atomically


class Footprint(NamedTuple):
    """`flash` and `ram` are bytes. `note` says what each counts, and which is an estimate.
    `check` says how the export was compared with its file."""

    files: list[Path]
    flash: int
    ram: int
    note: str
    check: str
    instructions: tuple[tuple[str, int], ...] = ()  # to expect, on each core


def ports(program: Program) -> tuple[dict[str, Shape], dict[str, Shape]]:
    """The inputs and the outputs, by what exports call them."""
    inputs, outputs = enumerate(program.input_shapes, 1), enumerate(program.output_shapes, 1)
    return (
        {f"input_{n}" if n > 1 else "input": shape for n, shape in inputs},
        {f"output_{n}" if n > 1 else "logits": shape for n, shape in outputs},
    )


def metadata(program: Program) -> dict[str, str]:
    """How to fill the first input and read the first output. Each value is JSON."""
    described: dict[str, object] = {
        "class_names": program.output_names,
        "feature_names": program.signature.feature_names,
        "task": program.task and asdict(program.task),
    }
    optional = {"sample_rate": program.signature.rate, "input_keywords": program.keywords}
    described |= {key: value for key, value in optional.items() if value}
    return {key: json.dumps(value) for key, value in described.items()}


def narrowest(integers: Array) -> Array:
    """The same integers in the smallest type that holds them all."""
    low, high = int(integers.min(initial=0)), int(integers.max(initial=0))
    # A signed type holds `high` exactly when it holds `-high - 1`.
    return integers.astype(np.min_scalar_type(min(low, -high - 1) if low < 0 else high))


def write_files(folder: Path, contents: Mapping[str, bytes | str]) -> list[Path]:
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / name, content)
    return [folder / name for name in contents]


def write_for_runtime(program: Program, path: Path, content: bytes, check: str) -> Footprint:
    """Writes a model whose memory is planned by its runtime, so that RAM is an estimate."""
    weights = [op.weights for op in program.layers.values()]
    return Footprint(
        write_files(path.parent, {path.name: content}),
        flash=len(content),
        ram=4 * (sum(w.values.size + w.bias.size for w in weights) + program.peak_floats()),
        note="Flash is the file's length. RAM is an estimate: float weights and the activations "
        "of one example. Neither counts the runtime.",
        check=check,
    )

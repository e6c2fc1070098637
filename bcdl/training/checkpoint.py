"""Checkpoints: tensors and plain values, never a pickled object."""

import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from bcdl.errors import BcdlError, require
from bcdl.storage import write_atomically

VERSION = 1


def save(path: Path, state: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save({"version": VERSION, **state}, buffer)
    write_atomically(path, buffer.getvalue())


def load(path: Path) -> dict[str, Any]:
    try:
        state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
        raise BcdlError(
            f"The checkpoint {path} is missing or damaged. Restore it from a copy, or train again."
        ) from error
    require(state["version"] <= VERSION, f"{path} was written by a newer bcdl. Upgrade bcdl.")
    return state


@contextmanager
def opened(path: Path) -> Iterator[dict[str, Any]]:
    """Its state, to be loaded into a net."""
    state = load(path)
    try:
        yield state
    except RuntimeError as error:
        raise BcdlError(
            f"{path} does not fit the net, whose code or data must have changed: {error}"
        ) from error

"""Checkpoints: tensors and plain values, never a pickled object."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import nn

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


def restore(path: Path, model: nn.Module) -> dict[str, Any]:
    """Loads the trained parameters into `model`, and returns the whole checkpoint."""
    state = load(path)
    try:
        model.load_state_dict(state["model"])
    except RuntimeError as error:
        raise BcdlError(
            f"{path} does not fit the net, whose code or data must have changed: {error}"
        ) from error
    return state

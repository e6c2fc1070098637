"""A user's images, with one folder for each class."""

from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from bcdl.data.dataset import Dataset
from bcdl.data.folders import labelled_files
from bcdl.data.images import deep_range, find_images, measure, read_image
from bcdl.data.splits import assemble
from bcdl.errors import require
from bcdl.graph.program import Signature
from bcdl.tasks import Kind

# Of the 256 levels of a byte, 16-bit images must span the first number, and should the second.
_LEAST_LEVELS, _FEW_LEVELS = 12, 64
_SAMPLE = 100  # images that show the range
_LONGEST_DEFAULT_SIDE = 64


def load(
    path: str | Path | None,
    size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None,
    channels: Literal[1, 3] | None = None,
    val_size: float = 0.1,
    test_size: float = 0.1,
    limit: int | None = None,
    group: str | None = None,
    task: Kind | None = None,
) -> Dataset:
    found = labelled_files(path, find_images, "images", group, task)
    train, rows = found.files["train"], found.divide(val_size, test_size)
    shape = _shape(train, size, channels)
    if shape[2] == 1:
        signature = Signature(shape[:2], "grey", pixels=True)
    else:
        signature = Signature(shape, "channels_last", pixels=True)
    inputs = found.decode(lambda file: read_image(file, *shape), signature.shape, "uint8")
    notes = found.notes + _depth_notes(train, inputs["train"])
    return assemble(inputs, found.targets, signature, rows, limit, found.groups, notes)


def _depth_notes(paths: list[Path], pixels: np.ndarray) -> list[str]:
    """A 16-bit image is scaled by its type's range, so that one image can be prepared alone."""
    step = len(paths) // _SAMPLE + 1
    sample = pixels[::step].reshape(len(paths[::step]), -1)
    levels = int(np.quantile(sample.max(1), 0.9) - np.quantile(sample.min(1), 0.1)) + 1
    ranges = [*filter(None, map(deep_range, paths[::step]))] if levels < _FEW_LEVELS else []
    if not ranges:
        return []
    message = (
        f"These 16-bit images use only the range from {np.min(ranges)} to {np.max(ranges)} of 0 to "
        f"65535, which leaves about {levels} of 256 grey levels. Stretch them all alike to the "
        "full range, or save their values as float32 for data=npz data.standardise=true."
    )
    require(levels >= _LEAST_LEVELS, message)
    return [message]


def _shape(
    paths: list[Path], size: int | tuple[int, int] | None, channels: int | None
) -> tuple[int, int, int]:
    """Height, width and channels: as given, or else as the training images suggest."""
    height, width = (size, size) if isinstance(size, int) else size or (0, 0)
    if height and width and channels:
        return height, width, channels
    measured = np.array([measure(path) for path in paths])
    usual = np.quantile(measured[:, :2], 0.5, axis=0, method="lower")
    usual = np.rint(usual * min(1, _LONGEST_DEFAULT_SIDE / usual.max())).clip(1)
    return height or int(usual[0]), width or int(usual[1]), channels or int(measured[:, 2].max())

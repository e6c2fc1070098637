"""A user's images, with one folder for each class."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from bcdl.data.arrays import allocate
from bcdl.data.dataset import Dataset
from bcdl.data.images import deep_range, find_images, measure, read_image
from bcdl.data.labelled_files import LabelledFiles
from bcdl.errors import require
from bcdl.graph.program import Signature
from bcdl.tasks import Kind

# Of the 256 levels of a byte, 16-bit images must span the first number, and should the second.
_LEAST_LEVELS, _FEW_LEVELS = 12, 64
_SAMPLE = 100  # images that show the range
_LONGEST_DEFAULT_SIDE = 64


def load(
    path: str | Path | None,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    val_size: float = 0.1,
    test_size: float = 0.1,
    limit: int | None = None,
    group: str | None = None,
    task: Kind | None = None,
) -> Dataset:
    found = LabelledFiles.under(path, "image_folder", find_images, "images", "jpg", group, task)
    files, rows = found.files, found.divide(val_size, test_size)
    shape = _shape(files["train"], size, channels)
    if shape[2] == 1:
        signature = Signature(shape[:2], "grey", True)
    else:
        signature = Signature(shape, "channels_last", True)
    inputs = {}
    for split, paths in files.items():
        inputs[split] = allocate((len(paths), *signature.shape), np.uint8)
        for row, file in enumerate(tqdm(paths, f"Reading {split}", leave=False, disable=None)):
            inputs[split][row] = read_image(file, *shape).reshape(signature.shape)
    found.notes.extend(_depth_notes(files["train"], inputs["train"]))
    return found.assemble(inputs, signature, rows, limit)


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
    paths: list[Path], size: int | Sequence[int] | None, channels: int | None
) -> tuple[int, int, int]:
    """Height, width and channels: as given, or else as the training images suggest."""
    require(channels in (None, 1, 3), f"data.channels={channels} must be 1, 3 or null.")
    sides = list(size) if isinstance(size, Sequence) else [size, size]
    require(
        size is None or (len(sides) == 2 and all(isinstance(n, int) and n > 0 for n in sides)),
        f"data.size={size} must be a number of pixels, or [height,width], or null.",
    )
    height, width = sides
    if height and width and channels:
        return height, width, channels
    measured = np.array([measure(path) for path in paths])
    usual = np.quantile(measured[:, :2], 0.5, axis=0, method="lower")
    usual = np.rint(usual * min(1, _LONGEST_DEFAULT_SIDE / usual.max())).clip(1)
    return height or int(usual[0]), width or int(usual[1]), channels or int(measured[:, 2].max())

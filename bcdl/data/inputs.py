"""Unlabelled inputs for a finished model. No torch is needed."""

import warnings
from collections.abc import Callable, Iterator
from math import prod
from pathlib import Path

import numpy as np

from bcdl.data.arrays import cast, check_finite, check_numeric
from bcdl.data.columns import Decimal, Warn, matrix
from bcdl.data.images import MODES, find_images, read_image
from bcdl.data.wording import listed
from bcdl.errors import BcdlError, require
from bcdl.graph.program import Signature

Batch = tuple[list[str], np.ndarray]
Named = tuple[list[str], Callable[[slice], np.ndarray]]  # examples, and what reads some of them
TABLE_SUFFIXES = (".csv", ".tsv")
_BATCH_SIZE = 128


def read_inputs(
    path: str | Path,
    signature: Signature,
    warn: Warn = warnings.warn,
    decimal: Decimal | None = None,
) -> Iterator[Batch]:
    """Names and raw examples from an image, a sound, a folder of them, a table or an .npy file."""
    path = Path(path).expanduser()
    require(
        path.exists(),
        f"There is no file or folder {path}. Give an image, WAV, folder, .csv or .npy.",
    )
    suffix = "" if path.is_dir() else path.suffix.lower()
    require(suffix != ".npz", f"{path} may hold several arrays. Save one with numpy.save, as .npy.")
    if suffix == ".npy":
        names, read = _array(path, signature)
    elif signature.rate:
        names, read = _sounds(path, signature, warn)
    elif signature.columns or suffix in TABLE_SUFFIXES:
        names, read = _table(path, signature, warn, decimal)
    else:
        names, read = _images(path, signature)
    batches = (slice(start, start + _BATCH_SIZE) for start in range(0, len(names), _BATCH_SIZE))
    return ((names[rows], read(rows).reshape(-1, *signature.shape)) for rows in batches)


def _table(path: Path, signature: Signature, warn: Warn, decimal: Decimal | None) -> Named:
    from bcdl.data.numbers import read_numbers  # polars is slow to import
    from bcdl.data.table import read_table
    from bcdl.data.windows import cut

    columns = signature.columns
    require(
        columns,
        f"This model was not trained on a table, so it knows no names for the columns of {path}. "
        f"Give an .npy file of examples of the shape {signature.shape}.",
    )
    table = read_table(path, [column.name for column in columns])
    texts = {name: table.filled(name).to_numpy() for name, categories in columns if categories}
    numeric = [name for name, _ in columns if name not in texts]
    examples = matrix(columns, texts | read_numbers(table, numeric, decimal), warn)
    lines = np.array(table.lines)
    if signature.window:
        examples, last = cut(table, examples, signature)
        lines = lines[last]
    return [f"{path}:{line}" for line in lines], examples.__getitem__


def _sounds(source: Path, signature: Signature, warn: Warn) -> Named:
    from bcdl.data.sounds import check_heard, find_sounds, is_cut, read_sound  # needs libsndfile

    paths = find_sounds(source) if source.is_dir() else [source]
    require(paths, f"This model takes sound, and there are no WAV files in {source}.")
    rate, samples = signature.rate, signature.shape[0]
    if cut := [path for path in paths if is_cut(path, rate, samples)]:
        for path in cut:
            check_heard(path, samples / rate)
        warn(f"The model hears only the first {samples / rate:g} s of {listed(cut)}.")
    names = [str(path) for path in paths]
    return names, lambda rows: np.stack([read_sound(path, rate, samples) for path in paths[rows]])


def _images(source: Path, signature: Signature) -> Named:
    paths = find_images(source) if source.is_dir() else [source]
    require(paths, f"There are no images in {source}.")
    shape = signature.net_shape
    require(
        signature.pixels and len(shape) == 3 and shape[0] in MODES,
        f"This model was not trained on images of bytes, so the size or scale that {source} "
        f"should have is unknown. Give an .npy file of examples of the shape {signature.shape}, "
        "prepared as the training data was.",
    )
    channels, height, width = shape

    def read(rows: slice) -> np.ndarray:
        images = np.stack([read_image(path, height, width, channels) for path in paths[rows]])
        return np.moveaxis(images, -1, 1) if signature.layout == "plain" else images

    return [str(path) for path in paths], read


def _array(path: Path, signature: Signature) -> Named:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError, EOFError) as error:
        raise BcdlError(
            f"Cannot read {path} as an .npy file: {error}. Write it again with numpy.save."
        ) from error
    check_numeric(str(path), array)
    single = _fits(array.shape, signature)
    require(
        single or _fits(array.shape[1:], signature),
        f"{path} has the shape {array.shape}. This model takes one example of the shape "
        f"{signature.shape}, or a batch of them.",
    )
    examples = cast(array[None] if single else array, np.float32)
    check_finite(str(path), examples)
    require(
        not (signature.pixels and array.dtype.kind == "f" and 0 < examples.max() <= 1),
        f"This model takes pixels from 0 to 255, and no value in {path} is above 1. "
        "Save the pixels unscaled.",
    )
    names = [str(path)] if single else [f"{path}[{row}]" for row in range(len(examples))]
    return names, examples.__getitem__


def _fits(shape: tuple[int, ...], signature: Signature) -> bool:
    """An example may also be flat, or have extra axes of size 1."""
    sides = [side for side in shape if side != 1]
    return sides in ([side for side in signature.shape if side != 1], [prod(signature.shape)])

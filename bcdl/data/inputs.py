"""Unlabelled inputs for a finished model. No torch is needed."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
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
    require(
        path.suffix.lower() != ".npz",
        f"{path} may hold several arrays. Save the one to predict with numpy.save, as .npy.",
    )
    if path.suffix.lower() == ".npy" and not path.is_dir():
        return _array(path, signature)
    if signature.rate:
        return _sounds(path, signature, warn)
    if signature.columns or path.suffix.lower() in TABLE_SUFFIXES:
        return _table(path, signature, warn, decimal)
    return _images(path, find_images(path) if path.is_dir() else [path], signature)


def _table(
    path: Path, signature: Signature, warn: Warn, decimal: Decimal | None
) -> Iterator[Batch]:
    from bcdl.data.numbers import read_numbers  # polars is slow to import
    from bcdl.data.table import read_table

    columns = signature.columns
    require(
        columns,
        f"This model was not trained on a table, so it knows no names for the columns of {path}. "
        f"Give an .npy file of examples of the shape {signature.shape}.",
    )
    require(not path.is_dir(), f"This model takes a table, and {path} is a folder. Name one file.")
    table = read_table(path, [column.name for column in columns])
    texts = {name: table.filled(name).to_numpy() for name, categories in columns if categories}
    numeric = [name for name, _ in columns if name not in texts]
    numbers = read_numbers(replace(table, witnesses=numeric), numeric, decimal)
    examples = matrix(columns, texts | numbers, warn)
    for start in range(0, len(examples), _BATCH_SIZE):
        rows = slice(start, start + _BATCH_SIZE)
        yield [f"{path}:{line}" for line in table.lines[rows]], examples[rows]


def _sounds(source: Path, signature: Signature, warn: Warn) -> Iterator[Batch]:
    from bcdl.data.sounds import check_heard, find_sounds, read_sound  # needs libsndfile

    paths = find_sounds(source) if source.is_dir() else [source]
    require(paths, f"This model takes sound, and there are no WAV files in {source}.")
    rate, samples, cut = signature.rate, signature.shape[0], []
    for start in range(0, len(paths), _BATCH_SIZE):
        read = {str(p): read_sound(p, rate, samples) for p in paths[start : start + _BATCH_SIZE]}
        for name in (name for name, (_, was_cut) in read.items() if was_cut):
            check_heard(Path(name), samples / rate)
            cut.append(name)
        yield [*read], np.stack([clip for clip, _ in read.values()])
    if cut:
        warn(f"The model hears only the first {samples / rate:g} s of {listed(cut)}.")


def _images(source: Path, paths: list[Path], signature: Signature) -> Iterator[Batch]:
    require(paths, f"There are no images in {source}.")
    shape = signature.net_shape
    require(
        signature.pixels and len(shape) == 3 and shape[0] in MODES,
        f"This model was not trained on images of bytes, so the size or scale that {source} "
        f"should have is unknown. Give an .npy file of examples of the shape {signature.shape}, "
        "prepared as the training data was.",
    )
    channels, height, width = shape
    for start in range(0, len(paths), _BATCH_SIZE):
        batch = paths[start : start + _BATCH_SIZE]
        images = np.stack([read_image(path, height, width, channels) for path in batch])
        if signature.layout == "plain":
            images = np.moveaxis(images, -1, 1)
        yield [str(path) for path in batch], images.reshape(len(batch), *signature.shape)


def _array(path: Path, signature: Signature) -> Iterator[Batch]:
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
    for start in range(0, len(examples), _BATCH_SIZE):
        batch = examples[start : start + _BATCH_SIZE]
        names = [f"{path}[{row}]" for row in range(start, start + len(batch))]
        yield [str(path)] if single else names, batch.reshape(len(batch), *signature.shape)


def _fits(shape: tuple[int, ...], signature: Signature) -> bool:
    """An example may also be flat, or have extra axes of size 1."""
    sides = [side for side in shape if side != 1]
    return sides in ([side for side in signature.shape if side != 1], [prod(signature.shape)])

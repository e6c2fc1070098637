"""A user's arrays, named as Keras names them."""

import zlib
from pathlib import Path
from typing import IO
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from bcdl.data.arrays import allocate, cast, check_finite, check_numeric, chunks
from bcdl.data.dataset import Dataset
from bcdl.data.labels import number_classes, one_label_each
from bcdl.data.splits import assemble
from bcdl.errors import BcdlError, require, suggest
from bcdl.graph.program import Layout, Signature
from bcdl.tasks.task import Task

_LAYOUTS: dict[str, Layout] = {
    "grey": "grey",
    "channels_first": "plain",
    "channels_last": "channels_last",
}
_SUFFIXES = {
    "train": ("_train", ""),
    "val": ("_val", "_valid", "_validation"),
    "test": ("_test",),
}
_MOST_CHANNELS = 4


def load(
    path: str | Path | None,
    layout: str | None = None,
    pixels: bool | None = None,
    val_size: float = 0.1,
    test_size: float = 0.1,
    limit: int | None = None,
) -> Dataset:
    if path is None:
        raise BcdlError("data=npz needs a file. Add data.path=FILE.npz.")
    inputs, labels = _read_splits(Path(path).expanduser())
    shape = inputs["train"].shape[1:]
    for split, x in inputs.items():
        require(
            x.shape[1:] == shape,
            f"An example of x_{split} has the shape {x.shape[1:]}, and one of x_train {shape}. "
            "Give every split the same shape.",
        )
        require(
            len(x) == len(labels[split]),
            f"x_{split} has {len(x)} examples, but y_{split} has {len(labels[split])} labels. "
            "The first axis must count the examples.",
        )
    scaled = _are_pixels(inputs) if pixels is None else pixels
    for split, x in inputs.items():
        inputs[split] = cast(x, np.uint8 if x.dtype == np.uint8 else np.float32)
        check_finite(f"x_{split}", inputs[split])
    classes = number_classes(labels)
    return assemble(
        inputs,
        classes.targets,
        Signature(shape, _layout(shape, layout), scaled),
        Task(names=classes.names),
        classes.total,
        val_size=val_size,
        test_size=test_size,
        by_class=True,
        limit=limit,
    )


def _read_splits(path: Path) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    inputs, labels = {}, {}
    require(path.is_file(), f"There is no file {path}. Set data.path to an .npz file.")
    try:
        with ZipFile(path) as archive:
            members = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}
            for split, (x_name, y_name) in _pairs(path, list(members)).items():
                x, y = (_read_array(n, archive.open(members[n])) for n in (x_name, y_name))
                check_numeric(x_name, x)
                inputs[split] = x[:, None] if x.ndim == 1 else x
                labels[split] = one_label_each(y_name, y)
    except BcdlError:
        raise
    except (OSError, ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise BcdlError(
            f"Cannot read {path} as an .npz file: {error}. Write it again with "
            "numpy.savez(FILE, x_train=..., y_train=..., x_test=..., y_test=...)."
        ) from error
    return inputs, labels


def _pairs(path: Path, names: list[str]) -> dict[str, tuple[str, str]]:
    """For each split that the file has, the names of its inputs and its labels."""
    pairs: dict[str, tuple[str, str]] = {}
    for split, suffixes in _SUFFIXES.items():
        used = [suffix for suffix in suffixes if f"x{suffix}" in names or f"y{suffix}" in names]
        if used or split == "train":
            suffix = (used or suffixes)[0]
            pairs[split] = (f"x{suffix}", f"y{suffix}")
    missing = [name for pair in pairs.values() for name in pair if name not in names]
    require(
        not missing,
        f"{path} lacks {' and '.join(missing)}. It holds: {', '.join(names) or 'nothing'}. "
        "Name the arrays x_train and y_train, and if you have them x_test and y_test.",
    )
    return pairs


def _read_array(name: str, member: IO[bytes]) -> np.ndarray:
    """As `numpy.load` does, but without needing the array to fit in memory."""
    with member:
        first_version = npy.read_magic(member) == (1, 0)
        read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(member)
        require(
            not dtype.hasobject,
            f"{name} holds pickled Python objects, which are not safe to open. Save examples of "
            "one shape with .astype('float32'), and labels with .astype(int) or .astype(str).",
        )
        array = allocate(shape[::-1] if fortran_order else shape, dtype)
        flat = array.reshape(-1)
        for part in chunks(flat):
            flat[part] = np.frombuffer(member.read(flat[part].nbytes), dtype, len(flat[part]))
    return array.T if fortran_order else array


def _are_pixels(inputs: dict[str, np.ndarray]) -> bool:
    verdicts = {split: _hold_bytes(x) for split, x in inputs.items()}
    train = inputs["train"]
    for split, x in inputs.items():
        require(
            verdicts[split] == verdicts["train"],
            f"Only one of x_train ({train.dtype}) and x_{split} ({x.dtype}) holds pixels from 0 "
            "to 255. Store both alike, or if they are on one scale set data.pixels=true or false.",
        )
    # Flat bytes that are all 0 or 1 are flags, not very dark images.
    return verdicts["train"] and bool(train.ndim > 2 or train.max() > 1)


def _hold_bytes(x: np.ndarray) -> bool:
    if x.dtype == np.uint8:
        return True
    return bool(x.dtype.kind in "iu" and x.ndim > 2 and x.min() >= 0 and x.max() <= 255)


def _layout(shape: tuple[int, ...], given: str | None) -> Layout:
    if given is not None:
        require(given in _LAYOUTS, f"There is no data.layout={given}. {suggest(given, _LAYOUTS)}")
        require(
            len(shape) == 2 if given == "grey" else len(shape) > 1,
            f"data.layout={given} does not fit examples of the shape {shape}. Leave it out.",
        )
        return _LAYOUTS[given]
    if len(shape) not in (2, 3):
        return "plain"
    first, last = shape[0] <= _MOST_CHANNELS, shape[-1] <= _MOST_CHANNELS
    if first == last:
        if len(shape) == 2:
            return "grey"
        first, last = shape[1] == shape[2], shape[0] == shape[1]  # images tend to be square
    require(
        first != last,
        f"An example has the shape {shape}, so its channels could be first or last. "
        "Add data.layout=channels_first or data.layout=channels_last.",
    )
    return "plain" if first else "channels_last"

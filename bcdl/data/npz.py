"""A user's arrays, named as Keras names them."""

import zlib
from pathlib import Path
from typing import IO
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from bcdl.data.arrays import allocate, cast, check_finite, check_numeric, check_resolution, chunks
from bcdl.data.blocks import Split, in_blocks
from bcdl.data.columns import respelled
from bcdl.data.dataset import Dataset
from bcdl.data.labels import Targets, read_targets
from bcdl.data.splits import assemble, divide
from bcdl.errors import BcdlError, require, suggest
from bcdl.graph.program import Layout, Signature
from bcdl.tasks import Kind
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
Splits = dict[str, np.ndarray]
_SAMPLE = 10_000  # rows that show whether float32 can hold a column
_MOST_CHANNELS = 4
# Bytes that stay darker than this are counts or answers. A flat row must also be as long as 8x8.
_DARKEST_IMAGES, _DARKEST_ROWS, _SHORTEST_ROW = 32, 128, 64


def load(
    path: str | Path | None,
    layout: str | None = None,
    pixels: bool | None = None,
    val_size: float = 0.1,
    test_size: float = 0.1,
    limit: int | None = None,
    group: str | None = None,
    standardise: bool | None = None,
    task: Kind | None = None,
    outputs: int | None = None,
    split: Split | None = None,
    legacy: bool = False,
) -> Dataset:
    """`legacy` reads and splits as the jobs of versions 1 and 2 did."""
    if path is None:
        raise BcdlError("data=npz needs a file. Add data.path=FILE.npz.")
    inputs, labels, groups = _read_splits(Path(path).expanduser(), group)
    shape = inputs["train"].shape[1:]
    for name, x in inputs.items():
        require(
            x.shape[1:] == shape,
            f"An example of x_{name} has the shape {x.shape[1:]}, and one of x_train {shape}. "
            "Give every split the same shape.",
        )
        require(
            labels[name].shape[1] == labels["train"].shape[1],
            f"y_{name} has {labels[name].shape[1]} values for each example, and y_train "
            f"{labels['train'].shape[1]}. Store them alike.",
        )
    scaled = _are_pixels(inputs) if pixels is None else pixels
    given = inputs["train"]
    for name, x in inputs.items():
        inputs[name] = cast(x, np.uint8 if x.dtype == np.uint8 else np.float32)
        check_finite(f"x_{name}", inputs[name])
    if given.ndim == 2 and given.dtype != np.float32 and not legacy:
        check_resolution((str(i), x) for i, x in enumerate(given[:: len(given) // _SAMPLE + 1].T))
    if all(y.dtype.kind == "U" for y in labels.values()) and not legacy:
        labels = respelled(labels)
    if labels["train"].size:
        require(outputs is None, "y_train shows how many outputs there are. Drop data.outputs.")
        targets = read_targets(labels, task, lambda split, row: f"y_{split}[{row}]")
    else:
        targets = Targets(labels, Task(task or "classification"), outputs or 0)
    whole = legacy or groups or {"val", "test"} <= inputs.keys()
    blocks = None if whole else in_blocks(inputs["train"], targets, split)
    return assemble(
        inputs,
        targets,
        Signature(shape, _layout(shape, layout), scaled),
        divide(targets, val_size, test_size, groups=groups, blocks=blocks),
        limit,
        groups=groups,
        standardise=standardise,
    )


def _read_splits(path: Path, group: str | None) -> tuple[Splits, Splits, Splits]:
    """Inputs, labels and any groups. In a file without labels, each example has an empty row."""
    inputs, labels, groups = {}, {}, {}
    require(path.is_file(), f"There is no file {path}. Set data.path to an .npz file.")
    try:
        with ZipFile(path) as archive:
            members = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}

            def read(name: str) -> np.ndarray:
                require(name in members, f"{path} lacks {name}. It holds: {', '.join(members)}.")
                return _read_array(name, archive.open(members[name]))

            for split, (x_name, y_name) in _pairs(path, list(members)).items():
                x = read(x_name)
                check_numeric(x_name, x)
                inputs[split] = x[:, None] if x.ndim == 1 else x
                labels[split] = (
                    _row_each(y_name, read(y_name), len(x)) if y_name else np.empty((len(x), 0))
                )
                if group:
                    name = group.lower() + x_name.removeprefix("x")
                    values = _row_each(name, read(name), len(x))
                    require(values.shape[1] == 1, f"{name} must give each example one group.")
                    groups[split] = values[:, 0]
    except BcdlError:
        raise
    except (OSError, ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise BcdlError(
            f"Cannot read {path} as an .npz file: {error}. Write it again with "
            "numpy.savez(FILE, x_train=..., y_train=..., x_test=..., y_test=...)."
        ) from error
    return inputs, labels, groups


def _row_each(name: str, array: np.ndarray, count: int) -> np.ndarray:
    """A row of numbers or text for each of `count` examples."""
    if array.size == count == max(array.shape, default=0):
        array = array.reshape(count, 1)
    require(
        array.shape[:1] == (count,),
        f"There are {count} examples, but {name} has {len(np.atleast_1d(array))} entries. "
        "The first axis must count the examples.",
    )
    require(
        array.ndim == 2 and array.size and array.dtype.kind in "biufSU",
        f"{name} holds {array.dtype} in the shape {array.shape}. "
        "Give one number, string or row of numbers for each example.",
    )
    return np.char.decode(array, "utf-8", "backslashreplace") if array.dtype.kind == "S" else array


def _pairs(path: Path, names: list[str]) -> dict[str, tuple[str, str]]:
    """For each split that the file has, the names of its inputs and of its labels, if any."""
    pairs: dict[str, tuple[str, str]] = {}
    for split, suffixes in _SUFFIXES.items():
        used = [suffix for suffix in suffixes if f"x{suffix}" in names or f"y{suffix}" in names]
        if used or split == "train":
            suffix = (used or suffixes)[0]
            pairs[split] = (f"x{suffix}", f"y{suffix}")
    if not any(y in names for _, y in pairs.values()):
        pairs = {split: (x, "") for split, (x, _) in pairs.items()}
    missing = [name for pair in pairs.values() for name in pair if name and name not in names]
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


def _are_pixels(inputs: Splits) -> bool:
    verdicts = {split: _hold_bytes(x) for split, x in inputs.items()}
    train = inputs["train"]
    brightest = max((x.max() for split, x in inputs.items() if verdicts[split]), default=0)
    flat = train.ndim == 2
    if brightest < (_DARKEST_ROWS if flat else _DARKEST_IMAGES):
        return False
    if flat and train.shape[1] < _SHORTEST_ROW:
        return False
    for split, x in inputs.items():
        require(
            verdicts[split] == verdicts["train"],
            f"Only one of x_train ({train.dtype}) and x_{split} ({x.dtype}) holds pixels from 0 "
            "to 255. Store both alike, or if they are on one scale set data.pixels=true or false.",
        )
    return True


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

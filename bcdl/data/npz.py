"""A user's arrays, named as Keras names them."""

import zlib
from collections.abc import Container
from pathlib import Path
from typing import IO, Literal
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from bcdl.data.arrays import allocate, cast, check_finite, check_numeric, check_resolution, chunks
from bcdl.data.columns import respelled
from bcdl.data.dataset import Dataset
from bcdl.data.holding_out import Split, by_groups, by_likeness
from bcdl.data.labels import Targets, read_targets
from bcdl.data.splits import assemble, divide
from bcdl.errors import BcdlError, require
from bcdl.graph.program import Layout, Signature
from bcdl.tasks import Kind
from bcdl.tasks.task import Task

Axes = Literal["grey", "channels_first", "channels_last"]
_SUFFIXES = {"train": ("_train", ""), "val": ("_val", "_valid", "_validation"), "test": ("_test",)}
_HOW_TO_SAVE = "Write it with numpy.savez(FILE, x_train=..., y_train=..., x_test=..., y_test=...)."
Splits = dict[str, np.ndarray]
_SAMPLE = 10_000  # rows that show whether float32 can hold a column
_MOST_CHANNELS = 4
# Bytes that stay darker than this are counts or answers. A flat row must also be as long as 8x8.
_DARKEST_IMAGES, _DARKEST_ROWS, _SHORTEST_ROW = 32, 128, 64


def load(
    path: str | Path | None,
    layout: Axes | None = None,
    pixels: bool | None = None,
    val_size: float = 0.1,
    test_size: float = 0.1,
    limit: int | None = None,
    group: str | None = None,
    standardise: bool | None = None,  # acts on the net, and not here
    task: Kind | None = None,
    outputs: int | None = None,
    split: Split | None = None,
    legacy: bool = False,
) -> Dataset:
    """`legacy` is for stored runs of versions 1 and 2, which keep their classes and splits."""
    if path is None:
        raise BcdlError("data=npz needs a file. Add data.path=FILE.npz.")
    inputs, labels, groups = _read_splits(Path(path).expanduser(), group)
    shape = inputs["train"].shape[1:]
    for name, x in inputs.items():
        for kind, found, train in (("x", x, inputs["train"]), ("y", labels[name], labels["train"])):
            require(
                found.shape[1:] == train.shape[1:],
                f"An example of {kind}_{name} has the shape {found.shape[1:]}, and one of "
                f"{kind}_train {train.shape[1:]}. Give every split the same shape.",
            )
    scaled = _are_pixels(inputs) if pixels is None else pixels
    given = inputs["train"]
    for name, x in inputs.items():
        inputs[name] = cast(x, np.uint8 if x.dtype == np.uint8 else np.float32)
        check_finite(f"x_{name}", inputs[name])
    if legacy:
        split = "rows"
    else:
        if given.ndim == 2 and given.dtype != np.float32:
            check_resolution(enumerate(given[:: len(given) // _SAMPLE + 1].T))
        if all(y.dtype.kind == "U" for y in labels.values()):
            labels = respelled(labels)
    if labels["train"].size:
        require(outputs is None, "y_train shows how many outputs there are. Drop data.outputs.")
        targets = read_targets(labels, task, lambda split, row: f"y_{split}[{row}]")
    else:
        targets = Targets(labels, Task(task or "classification"), outputs or 0)
    x = inputs["train"]
    hold_out = by_groups(targets, groups) if groups else by_likeness(x, targets, split)
    rows = divide(targets, val_size, test_size, hold_out)
    signature = Signature(shape, _layout(shape, layout), scaled)
    return assemble(inputs, targets, signature, rows, limit, groups)


def _read_splits(path: Path, group: str | None) -> tuple[Splits, Splits, Splits]:
    """Inputs, labels and any groups. In a file without labels, each example has an empty row."""
    inputs, labels, groups = {}, {}, {}
    require(path.is_file(), f"There is no file {path}. Set data.path to an .npz file.")
    try:
        with ZipFile(path) as archive:
            members = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}

            def read(name: str) -> np.ndarray:
                held = ", ".join(members)
                require(name in members, f"{path} lacks {name}. It holds: {held}. {_HOW_TO_SAVE}")
                return _read_array(name, archive.open(members[name]))

            ends = _suffixes(members)
            labelled = any(f"y{end}" in members for end in ends.values())
            for split, end in ends.items():
                x = read(f"x{end}")
                check_numeric(f"x{end}", x)
                inputs[split] = x[:, None] if x.ndim == 1 else x
                labels[split] = np.empty((len(x), 0))
                if labelled:
                    labels[split] = _row_each(f"y{end}", read(f"y{end}"), len(x))
                if group:
                    name = group.lower() + end
                    values = _row_each(name, read(name), len(x))
                    require(values.shape[1] == 1, f"{name} must give each example one group.")
                    groups[split] = values[:, 0]
    except BcdlError:
        raise
    except (OSError, ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise BcdlError(f"Cannot read {path} as an .npz file: {error}. {_HOW_TO_SAVE}") from error
    return inputs, labels, groups


def _row_each(name: str, array: np.ndarray, count: int) -> np.ndarray:
    """A row of numbers or text for each of `count` examples."""
    if array.size == count == max(array.shape, default=0):
        array = array.reshape(count, 1)
    require(
        array.ndim == 2 and len(array) == count and array.size and array.dtype.kind in "biufSU",
        f"There are {count} examples, but {name} has the shape {array.shape}, of {array.dtype}. "
        "Give one number, string or row of numbers for each example.",
    )
    return np.char.decode(array, "utf-8", "backslashreplace") if array.dtype.kind == "S" else array


def _suffixes(names: Container[str]) -> dict[str, str]:
    """What follows x and y in the names of each split that the file has."""
    found = {"train": "_train"}
    for split, suffixes in _SUFFIXES.items():
        if used := [end for end in suffixes if f"x{end}" in names or f"y{end}" in names]:
            found[split] = used[0]
    return found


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
    train, in_bytes = inputs["train"], [x for x in inputs.values() if _hold_bytes(x)]
    brightest = max((x.max() for x in in_bytes), default=0)
    if train.ndim == 2:
        pixels = brightest >= _DARKEST_ROWS and train.shape[1] >= _SHORTEST_ROW
    else:
        pixels = brightest >= _DARKEST_IMAGES
    require(
        not pixels or len(in_bytes) == len(inputs),
        "Only some of the splits hold whole pixels from 0 to 255. Store all alike, or if they are "
        "on one scale set data.pixels=true or false.",
    )
    return bool(pixels)


def _hold_bytes(x: np.ndarray) -> bool:
    whole_images = x.dtype.kind in "iu" and x.ndim > 2
    return bool(x.dtype == np.uint8 or (whole_images and x.min() >= 0 and x.max() <= 255))


def _layout(shape: tuple[int, ...], given: Axes | None) -> Layout:
    if given is not None:
        require(
            len(shape) == 2 if given == "grey" else len(shape) > 1,
            f"data.layout={given} does not fit examples of the shape {shape}. Leave it out.",
        )
        return "plain" if given == "channels_first" else given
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

"""A user's table: one CSV file, or a folder with one for each split."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from bcdl.data.arrays import rounding_notes
from bcdl.data.columns import Decimal, Warn, matrix, tidy
from bcdl.data.dataset import Dataset
from bcdl.data.features import check_spelling, describe, useful
from bcdl.data.images import entries
from bcdl.data.inputs import TABLE_SUFFIXES
from bcdl.data.labels import FEW_CLASSES, Targets, read_targets
from bcdl.data.numbers import MISSING, are_flags, holds_numbers, read_columns, read_numbers
from bcdl.data.splits import SPLIT_NAMES, assemble, divide
from bcdl.data.table import MAX_CELLS, MAX_COLUMNS, Table, read_table
from bcdl.data.wording import listed
from bcdl.errors import BcdlError, require
from bcdl.graph.program import Signature
from bcdl.tasks import Kind

Names = str | Sequence[str] | None

# By default a split is about this many rows, within these shares. Groups are coarse, so they
# get the larger share.
_HELD_OUT_ROWS, _LEAST_SHARE, _MOST_SHARE = 200, 0.1, 0.2


def load(
    path: str | Path | None,
    target: Names = None,
    features: Names = None,
    ignore: Names = None,
    categorical: Names = None,
    group: str | None = None,
    decimal: Decimal | None = None,
    standardise: bool | None = None,
    val_size: float | None = None,
    test_size: float | None = None,
    limit: int | None = None,
    task: Kind | None = None,
) -> Dataset:
    if path is None:
        raise BcdlError("data=csv needs a file. Add data.path=FILE.csv data.target=COLUMN.")
    answers, chosen, ignored, texts, by = map(
        _names, (target, features, ignore, categorical, group)
    )
    files = _files(Path(path).expanduser())
    tables = {"train": read_table(files.pop("train"), [*answers, *chosen, *ignored, *texts, *by])}
    train, others = tables["train"], {*answers, *by, *ignored}
    require(
        answers,
        "data=csv needs the column to predict. Add data.target=COLUMN, from: "
        f"{listed(filter(None, reversed(train.names)), 12)}.",
    )
    twice = [name for name in [*chosen, *by] if name in answers] + [n for n in by if n in chosen]
    require(not twice, f"{listed(twice)} can be only one of a target, a feature and the group.")
    tables |= {split: read_table(file, [*answers, *by]) for split, file in files.items()}

    notes: list[str] = []
    targets = _targets(tables, answers, task, decimal, texts, notes.append)
    groups = {split: _text(table, by[0]) for split, table in tables.items() if by}
    share = np.clip(_HELD_OUT_ROWS / len(train), _MOST_SHARE if by else _LEAST_SHARE, _MOST_SHARE)
    sizes = [float(share) if size is None else size for size in (val_size, test_size)]
    rows = divide(targets, *sizes, groups=groups)

    names = [name for name in chosen or train.names if name and name not in others]
    names = names if chosen else useful([*tables.values()], names, texts, notes.append)
    require(names, f"{train.path} has no column left to predict from. {' '.join(notes)}".strip())
    columns = tuple(describe(train, n, rows["train"], n in texts, notes.append) for n in names)
    signature = Signature((sum(len(c.categories) or 1 for c in columns),), columns=columns)
    _check_size(signature.shape[0], sum(map(len, tables.values())))
    inputs = {}
    for split, table in tables.items():
        values = read_columns(table, columns, decimal)
        inputs[split] = matrix(columns, values, notes.append)
        if split == "train":
            notes += rounding_notes((c.name, values[c.name]) for c in columns if not c.categories)
    return assemble(
        inputs,
        targets,
        signature,
        rows,
        limit,
        groups=groups,
        notes=tuple(notes),
        standardise=standardise,
    )


def _names(given: Names) -> list[str]:
    names = [] if given is None else [given] if isinstance(given, str | int | float) else given
    return [*dict.fromkeys(map(tidy, names))]


def _files(path: Path) -> dict[str, Path]:
    if not path.is_dir():
        require(path.is_file(), f"There is no file {path}. Set data.path to a CSV file.")
        return {"train": path}
    tables = [file for file in entries(path) if file.suffix.lower() in TABLE_SUFFIXES]
    files = {}
    for split, stems in SPLIT_NAMES.items():
        found = [file for file in tables if file.stem.lower() in stems]
        require(len(found) < 2, f"Only one of {listed(found)} can be the {split} data. Move one.")
        if found:
            files[split] = found[0]
    require(
        "train" in files,
        f"{path} has no train.csv. Set data.path to one file, or to a folder with train.csv and "
        f"test.csv. Its tables: {listed(file.name for file in tables)}.",
    )
    return files


def _targets(
    tables: Mapping[str, Table],
    names: Sequence[str],
    kind: Kind | None,
    decimal: Decimal | None,
    categorical: Sequence[str],
    warn: Warn,
) -> Targets:
    name, cells = names[0], tables["train"].column(names[0])
    classes = len(names) == 1 and kind not in ("regression", "multilabel")
    if classes and (name in categorical or are_flags(cells) or not holds_numbers(cells)):
        labels = {split: _classes(table, name)[:, None] for split, table in tables.items()}
        different = np.unique(labels["train"]).tolist()
        require(
            kind or len(different) <= max(FEW_CLASSES, len(cells) / 2),
            f"Column {name!r} holds {len(different):,} different texts in {len(cells):,} rows, too "
            "many to learn as classes. Choose another data.target, or add task=classification.",
        )
        check_spelling(name, different, warn)
    else:
        labels = {
            split: np.column_stack([*read_numbers(table, names, decimal).values()])
            for split, table in tables.items()
        }

    def place(split: str, row: int) -> str:
        return f"The target in {tables[split].path}, line {tables[split].lines[row]},"

    return read_targets(labels, kind, place, tuple(names))


def _text(table: Table, name: str) -> np.ndarray:
    cells = table.filled(name)
    return cells.replace({cell: tidy(cell) for cell in cells.unique()}).to_numpy().astype(str)


def _classes(table: Table, name: str) -> np.ndarray:
    cells = table.filled(name)
    for row in (cells.str.to_lowercase().is_in(MISSING) | (cells == name)).arg_true()[:1]:
        raise BcdlError(
            f"{table.place(row, name)}: {cells[row]!r} reads as a missing class or a second "
            "header. Delete the row, or if it is a class, give it another name."
        )
    return _text(table, name)


def _check_size(inputs: int, rows: int) -> None:
    require(
        inputs <= MAX_COLUMNS and inputs * rows <= MAX_CELLS,
        f"With one for each category, there are {inputs:,} inputs in {rows:,} rows. The limits "
        f"are {MAX_COLUMNS:,} inputs and {MAX_CELLS:,} values. Leave columns out with data.ignore.",
    )

"""A user's table: one CSV file, or a folder with one for each split."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from bcdl.data.arrays import check_resolution
from bcdl.data.blocks import MOST_COLUMNS, Split, in_blocks
from bcdl.data.columns import Decimal, Warn, matrix, respelled, tidy
from bcdl.data.dataset import Dataset
from bcdl.data.features import (
    MAX_CATEGORIES,
    check_categories,
    check_no_totals,
    check_no_units,
    why_useless,
)
from bcdl.data.identifiers import Identifiers
from bcdl.data.images import entries
from bcdl.data.inputs import TABLE_SUFFIXES
from bcdl.data.labels import FEW_CLASSES, Targets, read_targets
from bcdl.data.numbers import MISSING, are_flags, holds_numbers, read_numbers
from bcdl.data.splits import SPLIT_NAMES, assemble, divide
from bcdl.data.table import MAX_CELLS, MAX_COLUMNS, Table, read_table
from bcdl.data.wording import listed
from bcdl.errors import BcdlError, require
from bcdl.graph.program import Column, Signature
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
    split: Split | None = None,
    legacy: bool = False,
) -> Dataset:
    """`legacy` reads and splits as the jobs of versions 1 and 2 did."""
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
    tables |= {part: read_table(file, [*answers, *by]) for part, file in files.items()}

    notes: list[str] = []
    found = Identifiers(train, [] if legacy else [n for n in train.names if n not in answers + by])
    names = [name for name in chosen or train.names if name and name not in others]
    for name in [*names, *answers]:
        if not (legacy or name in texts or found.why_left_out(name)):
            check_no_units(train, name)
    if not chosen:
        names = [n for n in names if n in texts or _useful(tables, n, found, legacy, notes.append)]
    require(names, f"{train.path} has no column left to predict from. {' '.join(notes)}".strip())

    numeric = [name for name in names if name not in texts and holds_numbers(train.column(name))]
    if not legacy:
        tables = {part: replace(t, witnesses=[*numeric, *answers]) for part, t in tables.items()}
    targets = _targets(tables, answers, task, decimal, answers[0] in texts, legacy)
    values = {part: read_numbers(table, numeric, decimal) for part, table in tables.items()}
    if not legacy:
        check_resolution(values["train"].items())
        quantities = [] if targets.task.has_classes else [*targets.values["train"].T]
        check_no_totals(train, [*values["train"].values(), *quantities])
    for name in [name for name in names if name not in values["train"]]:
        for part, spelled in _categories(tables, name, legacy or name in texts).items():
            values[part][name] = spelled

    groups = {part: _text(table, by[0]) for part, table in tables.items() if by}
    apart, blocks = groups, None
    if not (by or legacy or {"val", "test"} <= tables.keys()):
        apart = {} if split else found.groups(names, notes.append)
        blocks = in_blocks(
            _sample(values["train"]), targets, "rows" if apart else split, found.time()
        )
    least = _MOST_SHARE if apart else _LEAST_SHARE
    share = float(np.clip(_HELD_OUT_ROWS / len(train), least, _MOST_SHARE))
    sizes = [share if size is None else size for size in (val_size, test_size)]
    rows = divide(targets, *sizes, groups=apart, blocks=blocks)

    signature = _signature(names, values["train"], rows["train"], texts)
    inputs = {part: matrix(signature.columns, values[part], notes.append, True) for part in tables}
    return assemble(
        inputs,
        targets,
        signature,
        rows,
        limit,
        groups=groups,
        notes=(*notes,),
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


def _useful(
    tables: Mapping[str, Table], name: str, found: Identifiers, legacy: bool, warn: Warn
) -> bool:
    cells = pl.concat([table.column(name) for table in tables.values() if name in table.positions])
    if reason := found.why_left_out(name) or why_useless(name, cells, legacy):
        warn(f"Column {name!r} is left out: {reason}.")
    return not reason


def _signature(
    names: Sequence[str],
    values: Mapping[str, np.ndarray],
    rows: np.ndarray,
    categorical: Sequence[str],
) -> Signature:
    """A column's categories are those in the training `rows`."""
    columns = []
    for name in names:
        categories = sorted({*values[name][rows]}) if values[name].dtype == object else []
        require(
            name in categorical or len(categories) <= MAX_CATEGORIES,
            f"Column {name!r} holds {len(categories):,} different texts, each of which would be an "
            "input. Leave it out of data.features, or name it in data.categorical.",
        )
        columns.append(Column(name, tuple(categories)))
    inputs, count = sum(len(column.categories) or 1 for column in columns), len(values[names[0]])
    require(
        inputs <= MAX_COLUMNS and inputs * count <= MAX_CELLS,
        f"With one for each category, there are {inputs:,} inputs in {count:,} rows. The limits "
        f"are {MAX_COLUMNS:,} inputs and {MAX_CELLS:,} values. Leave columns out with data.ignore.",
    )
    return Signature((inputs,), columns=tuple(columns))


def _sample(values: Mapping[str, np.ndarray]) -> np.ndarray:
    """Some columns as numbers. A category's is the row in which it first occurs."""
    columns = [*values.values()][:: -(-len(values) // MOST_COLUMNS)]
    for index, column in enumerate(columns):
        if column.dtype == object:
            first: dict[str, int] = {}
            columns[index] = np.array([first.setdefault(x, row) for row, x in enumerate(column)])
    return np.column_stack(columns)


def _targets(
    tables: Mapping[str, Table],
    names: Sequence[str],
    kind: Kind | None,
    decimal: Decimal | None,
    categorical: bool,
    legacy: bool,
) -> Targets:
    name, cells = names[0], tables["train"].column(names[0])
    classes = len(names) == 1 and kind not in ("regression", "multilabel")
    if classes and (categorical or are_flags(cells) or not holds_numbers(cells)):
        for table in tables.values():
            found = table.filled(name)
            for row in (found.str.to_lowercase().is_in(MISSING) | (found == name)).arg_true()[:1]:
                raise BcdlError(
                    f"{table.place(row, name)}: {found[row]!r} reads as a missing class or a "
                    "second header. Delete the row, or if it is a class, give it another name."
                )
        texts = _categories(tables, name, legacy or categorical)
        labels = {split: y[:, None] for split, y in texts.items()}
        different = len({*labels["train"].flat})
        require(
            kind or different <= max(FEW_CLASSES, len(cells) / 2),
            f"Column {name!r} holds {different:,} different texts in {len(cells):,} rows, too "
            "many to learn as classes. Choose another data.target, or add task=classification.",
        )
    else:
        labels = {
            split: np.column_stack([*read_numbers(table, names, decimal).values()])
            for split, table in tables.items()
        }

    def place(split: str, row: int) -> str:
        return f"The target in {tables[split].path}, line {tables[split].lines[row]},"

    return read_targets(labels, kind, place, tuple(names))


def _categories(tables: Mapping[str, Table], name: str, exact: bool) -> dict[str, np.ndarray]:
    if not exact:
        check_categories(tables["train"], name)
    texts = {split: _text(table, name) for split, table in tables.items()}
    return texts if exact else respelled(texts)


def _text(table: Table, name: str) -> np.ndarray:
    """As objects: an array of strings would give every row the room of the longest."""
    cells = table.filled(name)
    return cells.replace({cell: tidy(cell) for cell in cells.unique()}).to_numpy()

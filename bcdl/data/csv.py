"""A user's table: one CSV file, or a folder with one for each split."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from bcdl.data.arrays import check_resolution
from bcdl.data.columns import Decimal, matrix, tidy
from bcdl.data.dataset import Dataset
from bcdl.data.features import check_no_totals, check_no_units, signature_of, texts_in, why_useless
from bcdl.data.holding_out import Split, by_groups, by_likeness
from bcdl.data.identifiers import Identifiers
from bcdl.data.images import entries
from bcdl.data.inputs import TABLE_SUFFIXES
from bcdl.data.labels import FEW_CLASSES, read_targets
from bcdl.data.numbers import MISSING, are_flags, holds_numbers, read_numbers
from bcdl.data.splits import SPLIT_NAMES, assemble, divide
from bcdl.data.table import Table, read_table
from bcdl.data.windows import Log, check_window, windowed
from bcdl.data.wording import listed
from bcdl.errors import BcdlError, require
from bcdl.graph.program import Cutting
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
    standardise: bool | None = None,  # acts on the net, and not here
    val_size: float | None = None,
    test_size: float | None = None,
    limit: int | None = None,
    task: Kind | None = None,
    split: Split | None = None,
    legacy: bool = False,
    window: int | None = None,
    stride: int | None = None,
    pause: float | None = None,
) -> Dataset:
    """`legacy` is for stored runs of versions 1 and 2, which keep their features and splits."""
    if path is None:
        raise BcdlError("data=csv needs a file. Add data.path=FILE.csv data.target=COLUMN.")
    check_window(window, stride, pause)
    require(not (window and split == "rows"), "Windows need runs of rows. Leave data.split out.")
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
    as_spelled, split = ({*train.names}, "rows") if legacy else ({*texts}, split)
    unnamed = [] if legacy else [name for name in train.names if name not in answers + by]
    found, cutting = Identifiers(train, unnamed, bool(window)), Cutting((*by[:1],), pause or 0)
    names = [name for name in chosen or train.names if name and name not in others]
    for name in [*names, *answers]:
        if not (name in as_spelled or found.why_left_out(name)):
            check_no_units(train, name)
    for name in [] if chosen else [name for name in names if name not in texts]:
        if reason := found.why_left_out(name) or why_useless(tables, name, legacy):
            notes.append(f"Column {name!r} is left out: {reason}.")
            names.remove(name)
    require(names, f"{train.path} has no column left to predict from. {' '.join(notes)}".strip())

    numeric = [name for name in names if name not in texts and holds_numbers(train.column(name))]

    def numbers(table: Table, wanted: Sequence[str]) -> dict[str, np.ndarray]:
        return read_numbers(table, wanted, decimal, table.distinct if legacy else numeric + answers)

    if _holds_classes(train, answers, task, answers[0] in texts):
        labels = _classes(tables, answers[0], task, answers[0] in as_spelled)
    else:
        labels = {p: np.column_stack([*numbers(t, answers).values()]) for p, t in tables.items()}
    targets = read_targets(labels, task, lambda part, row: tables[part].place(row), (*answers,))
    values = {part: numbers(table, numeric) for part, table in tables.items()}
    if not legacy:
        check_resolution(values["train"].items())
        quantities = [] if targets.task.has_classes else [*targets.values["train"].T]
        check_no_totals(train, [*values["train"].values(), *quantities])
    for name in [name for name in names if name not in values["train"]]:
        for part, spelled in texts_in(tables, name, name in as_spelled).items():
            values[part][name] = spelled

    groups = apart = texts_in(tables, by[0], exact=True) if by else {}
    if not (by or split or {"val", "test"} <= tables.keys()):
        apart = found.groups(names, notes.append)
    logs, time = {}, found.time()
    if window:
        for part, table in tables.items():
            rest = [name for name in table.names if name not in {*names, *answers, *by}]
            log = Log.of(table, rest, window, cutting)
            varies = targets.task.kind == "regression"
            logs[part] = log if varies else log.cut_by(targets.values[part])
        log, time = logs["train"], logs["train"].order
        if not targets.task.has_classes:
            split = "blocks"
        elif not apart and log.are_enough(targets.strata):
            apart = {"train": log.recordings}
    if apart:
        share, hold_out = _MOST_SHARE, by_groups(targets, apart)
    else:
        share = float(
            np.clip(_HELD_OUT_ROWS * (window or 1) / len(train), _LEAST_SHARE, _MOST_SHARE)
        )
        hold_out = by_likeness(_as_numbers(values["train"]), targets, split, time)
    val_size, test_size = (share if size is None else size for size in (val_size, test_size))
    rows = divide(targets, val_size, test_size, hold_out)

    signature = signature_of(names, values["train"], rows["train"], texts)
    inputs = {part: matrix(signature.columns, values[part], notes.append, True) for part in tables}
    if window:
        inputs, targets = windowed(logs, inputs, targets, rows, window, stride or window)
        rows, groups = {part: np.arange(len(x)) for part, x in inputs.items()}, {}
        signature = replace(signature, shape=(*signature.shape, window), cutting=cutting)
    return assemble(inputs, targets, signature, rows, limit, groups, notes)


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


def _holds_classes(table: Table, names: list[str], task: Kind | None, categorical: bool) -> bool:
    """Whether the target names its classes in words."""
    cells = table.column(names[0])
    possible = len(names) == 1 and task not in ("regression", "multilabel")
    return possible and (categorical or are_flags(cells) or not holds_numbers(cells))


def _classes(
    tables: Mapping[str, Table], name: str, task: Kind | None, exact: bool
) -> dict[str, np.ndarray]:
    for table in tables.values():
        found = table.filled(name)
        for row in (found.str.to_lowercase().is_in(MISSING) | (found == name)).arg_true()[:1]:
            raise BcdlError(
                f"{table.place(row, name)}: {found[row]!r} reads as a missing class or a "
                "second header. Delete the row, or if it is a class, give it another name."
            )
    texts = texts_in(tables, name, exact)
    different, rows = len({*texts["train"]}), len(texts["train"])
    require(
        task or different <= max(FEW_CLASSES, rows / 2),
        f"Column {name!r} holds {different:,} different texts in {rows:,} rows, too many to learn "
        "as classes. Choose another data.target, or add task=classification.",
    )
    return {split: y[:, None] for split, y in texts.items()}


def _as_numbers(values: Mapping[str, np.ndarray]) -> np.ndarray:
    """A category's number is the row in which it first occurs."""
    columns = [*values.values()]
    for index, column in enumerate(columns):
        if column.dtype == object:
            first: dict[str, int] = {}
            columns[index] = np.array([first.setdefault(x, row) for row, x in enumerate(column)])
    return np.column_stack(columns)

"""Which of a table's columns become inputs, and the slips that would spoil them."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from bcdl.data.columns import likeness, respelled, tidy
from bcdl.data.numbers import holds_numbers
from bcdl.data.table import Table, check_size
from bcdl.data.wording import listed
from bcdl.errors import BcdlError, require
from bcdl.graph.program import Column, Signature

_MOST_CATEGORIES = 200  # unless data.categorical names the column
_LEAST_ROWS = 20  # in fewer, values may all differ by chance
_LONGEST_CATEGORY = 200  # characters
_INDEX = re.compile(r"Unnamed: \d+(\.\d+)?")  # pandas' name for an index that it has read back
_ID = re.compile(r"(?i:(^|[\W_])(id|idx|index|row|no|nr)\.?$|^id[\W_])|[a-z]I[dD]$")
_WITH_UNIT = r"^[-+]?\d[\d.,]* ?[\p{L}°][\p{L}°/.]{0,11}[23²³]?$|^[A-Z]{3} \d[\d.,]*$"


def why_useless(tables: Mapping[str, Table], name: str, legacy: bool) -> str | None:
    """The reason, if a column is blank or just tells the rows apart."""
    cells = pl.concat([table.column(name) for table in tables.values() if name in table.names])
    if cells.null_count() == len(cells):
        return "it is empty"
    if _INDEX.fullmatch(name):
        return "it is an index"
    if not holds_numbers(cells):
        different = cells.n_unique()
        if different == 1 < len(cells):
            return "every row has the same text"
        rare = not legacy and _LEAST_ROWS < different > len(cells) / _LEAST_ROWS
        if rare or different > _MOST_CATEGORIES or 2 * different > max(len(cells), _LEAST_ROWS):
            return (
                f"it holds {different:,} different texts, as names, ids and free text do. "
                "To make each an input, name it in data.categorical"
            )
        return None
    whole = cells.cast(pl.Int64, strict=False)
    if whole.null_count():
        return None
    different, span = whole.n_unique(), np.ptp(whole.to_numpy().astype(float))
    # In a file that is sorted by class, a row's number gives its class away.
    counts_rows = different == len(cells) >= _LEAST_ROWS and span < 2 * len(cells)
    if counts_rows or (_ID.search(name) and different > 0.8 * len(cells)):
        return "it looks like a row number or an id. To use it, name it in data.features"
    return None


def check_no_units(table: Table, name: str) -> None:
    """74kg is a quantity among many such. Among a few, as 4G and 5G are, it is a category."""
    if holds_numbers(cells := table.column(name)):
        return
    values = cells.filter(found := cells.str.contains(_WITH_UNIT)).unique()
    if len(values) > max(10, cells.n_unique() / 2):
        raise BcdlError(
            f"{table.place(row := found.arg_true()[0], name)}: {cells[row]!r} is a number with a "
            "unit. Give the numbers alone, or if they are categories, name it in data.categorical."
        )


def texts_in(tables: Mapping[str, Table], name: str, exact: bool) -> dict[str, np.ndarray]:
    """As objects, since an array of strings would give every row the room of the longest.

    Unless `exact`, the spellings of one word become one.
    """
    texts = {}
    for split, table in tables.items():
        cells = table.filled(name)
        texts[split] = cells.replace({cell: tidy(cell) for cell in cells.unique()}).to_numpy()
    if exact:
        return texts
    _check_categories(tables["train"], name)
    return respelled(texts)


def signature_of(
    names: Sequence[str], values: Mapping[str, np.ndarray], rows: np.ndarray, texts: Sequence[str]
) -> Signature:
    """A column's categories are those in the training `rows`. `texts` may have any number."""
    columns = []
    for name in names:
        categories = sorted({*values[name][rows]}) if values[name].dtype == object else []
        require(
            name in texts or len(categories) <= _MOST_CATEGORIES,
            f"Column {name!r} holds {len(categories):,} different texts, each of which would be an "
            "input. Leave it out of data.features, or name it in data.categorical.",
        )
        columns.append(Column(name, tuple(categories)))
    inputs = sum(len(column.categories) or 1 for column in columns)
    check_size("With a column for each category, the table", inputs, len(values[names[0]]))
    return Signature((inputs,), columns=tuple(columns))


def _check_categories(table: Table, name: str) -> None:
    cells = table.column(name)
    for row in (cells.str.len_chars() > _LONGEST_CATEGORY).arg_true()[:1]:
        raise BcdlError(f"{table.place(row, name)}: this is free text, not a category. Correct it.")
    first: dict[str, str] = {}
    for value in cells.drop_nulls().unique().sort():
        other = first.setdefault(likeness(value).lower(), value)
        require(
            likeness(other) == likeness(value),
            f"Column {name!r} has both {listed([other, value])}. If they mean the same, spell "
            "them alike. If not, name the column in data.categorical.",
        )


def check_no_totals(table: Table, numbers: Sequence[np.ndarray]) -> None:
    """A row at either end that is the sum of the others in half of the columns, by any label."""
    if len(table) < _LEAST_ROWS or not numbers:
        return
    ends, sums = np.r_[0, len(table) - 3 : len(table)], np.zeros(4)
    for values in numbers:
        own = np.abs(values[ends])
        largest = own > np.partition(np.abs(values), -2)[-2]
        sums += largest & (np.abs(values.sum() - 2 * values[ends]) <= 1e-3 * own)
    require(
        sums.max() < len(numbers) / 2,
        f"{table.place(ends[sums.argmax()])}: this row holds totals, not an example. Delete it.",
    )

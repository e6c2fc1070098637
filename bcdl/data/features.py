"""Which of a table's columns become inputs, and whether as numbers or as categories."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import polars as pl

from bcdl.data.columns import Warn, tidy
from bcdl.data.numbers import holds_numbers
from bcdl.data.table import Table
from bcdl.data.wording import listed
from bcdl.errors import require
from bcdl.graph.program import Column

MAX_CATEGORIES = 200  # unless data.categorical names the column
_LEAST_ROWS = 20  # in fewer, values may all differ by chance
_INDEX = re.compile(r"Unnamed: \d+(\.\d+)?")  # pandas' name for an index that it has read back
_ID = re.compile(r"(?i:(^|[\W_])(id|idx|index|row|no|nr)\.?$|^id[\W_])|[a-z]I[dD]$")


def useful(
    tables: Sequence[Table], names: Sequence[str], categorical: Sequence[str], warn: Warn
) -> list[str]:
    """Those of `names` that describe an example, and do not just tell the rows apart."""
    kept = []
    for name in names:
        cells = pl.concat([table.column(name) for table in tables if name in table.positions])
        if name not in categorical and (fault := _fault(name, cells)):
            warn(f"Column {name!r} is left out: {fault}.")
        else:
            kept.append(name)
    return kept


def describe(table: Table, name: str, rows: np.ndarray, categorical: bool, warn: Warn) -> Column:
    """A column as the net will take it. Its categories are those in the training `rows`."""
    if not categorical and holds_numbers(table.column(name)):
        return Column(name)
    categories = sorted({*map(tidy, table.filled(name).gather(rows).unique())})
    require(
        categorical or len(categories) <= MAX_CATEGORIES,
        f"Column {name!r} holds {len(categories):,} different texts, each of which would be an "
        "input. Leave it out of data.features, or name it in data.categorical if that is meant.",
    )
    check_spelling(name, categories, warn)
    return Column(name, tuple(categories))


def check_spelling(name: str, values: Sequence[str], warn: Warn) -> None:
    first: dict[str, str] = {}
    for value in values:
        if (other := first.setdefault(_likeness(value), value)) != value:
            warn(f"Column {name!r} has both {listed([other, value])}, which count as different.")
            return


def _likeness(value: str) -> str:
    return unicodedata.normalize("NFKC", value).casefold().rstrip(".\0")


def _fault(name: str, cells: pl.Series) -> str | None:
    if cells.null_count() == len(cells):
        return "it is empty"
    if _INDEX.fullmatch(name):
        return "it is an index"
    if not holds_numbers(cells):
        different = cells.n_unique()
        if different == 1 < len(cells):
            return "every row has the same text"
        if different > MAX_CATEGORIES or 2 * different > max(len(cells), _LEAST_ROWS):
            return (
                f"it holds {different:,} different texts, as ids, dates and free text do. "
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

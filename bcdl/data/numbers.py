"""Numbers as tables write them. What could be read in two ways is refused."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from bcdl.data.columns import FLAGS, Decimal
from bcdl.data.table import Table
from bcdl.errors import BcdlError

# What people and programs write for a value that they do not have, in lower case.
MISSING = ("?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null")
_NO_NUMBER = (*MISSING, "-", "--", ".", "none", "missing", "unknown", "inf", "-inf")
_MARKS = {"point": ".", "comma": ","}
_MINUS = "\N{MINUS SIGN}"
_SPACERS = "\\s'\N{RIGHT SINGLE QUOTATION MARK}"  # between thousands, whatever the decimal mark
# Meant as a number, though perhaps with a currency, a unit or brackets.
_NUMERIC = (
    rf"^[-+{_MINUS}(<>='\"]*\p{{Sc}}?\s?-?[\d.,{_SPACERS}]*\d[.,]?([eE][-+]?\d+)?"
    r"(\s?[%)\-\"\p{Sc}]|\s[\p{L}°/²]{1,5})?$|^-?\d+[.,]\d+[\p{L}°]{1,3}$"
)
_DOTTED = r"\.\d{1,2}\.\d"  # as in dates and versions; thousands come in threes
_SAMPLE = 10_000  # cells that show what a column holds
_SAY_WHICH = "Say which sign marks decimals with data.decimal=point or comma (predict: decimal=)."


def holds_numbers(cells: pl.Series) -> bool:
    """Whether most different values are meant as numbers, so that the others are mistakes."""
    if cells.cast(pl.Float64, strict=False).null_count() == cells.null_count():
        return True
    cells = cells.drop_nulls()
    values = cells.gather_every(len(cells) // _SAMPLE + 1).unique().str.to_lowercase()
    values = values.filter(~values.is_in(_NO_NUMBER))
    numeric = values.str.contains(_NUMERIC) & ~values.str.contains(_DOTTED)
    return are_flags(values) or 2 * int(numeric.sum()) >= len(values)


def read_numbers(
    table: Table, names: Sequence[str], decimal: Decimal | None, others: Iterable[str] = ()
) -> dict[str, np.ndarray]:
    """These columns in float64. true and yes are 1, and false and no are 0.

    The `others` may show which mark is the decimal one, where these leave it open.
    """
    mark = _MARKS[decimal] if decimal else _decimal_mark(table, names, others)
    return {name: _numbers(table, name, mark, certain=bool(decimal)) for name in names}


def are_flags(cells: pl.Series) -> bool:
    if len(cells) and str(cells[0]).lower() not in FLAGS:  # quick, for thousands of columns
        return False
    return bool(cells.str.to_lowercase().is_in([*FLAGS]).all())


def _decimal_mark(table: Table, names: Sequence[str], others: Iterable[str]) -> str:
    """The mark that most of the file's numbers use."""
    columns = {name: table.column(name) for name in names}
    every = pl.concat([pl.Series(dtype=pl.String), *columns.values()])
    uses = {mark: int(every.str.contains(rf"[{mark}]\d*([eE].+)?$").sum()) for mark in ".,"}
    mark = "," if uses[","] > uses["."] else "."
    if not uses[mark] or (mark, table.separator) == (".", ","):
        return mark
    thousands = rf"^[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$"
    decimals = rf"^[-+{_MINUS}]?[\d{',.'[mark == ',']}{_SPACERS}]*[{mark}]\d*([eE][-+]?\d+)?$"
    for cells in map(table.column, [*names, *others]):
        if (cells.str.contains(decimals) & ~cells.str.contains(thousands)).any():
            return mark
    doubtful = {name: cells.str.contains(thousands).arg_true() for name, cells in columns.items()}
    if not any(map(len, doubtful.values())):  # marks such as those of 1,234,567 are no decimals
        return ",."[mark == ","]
    name, row = next((name, rows[0]) for name, rows in doubtful.items() if len(rows))
    raise BcdlError(
        f"{table.place(row, name)}: the {mark!r} in {columns[name][row]} could mark decimals or "
        f"thousands. {_SAY_WHICH}"
    )


def _numbers(table: Table, name: str, mark: str, certain: bool) -> np.ndarray:
    cells = table.filled(name)
    if are_flags(cells):
        return cells.str.to_lowercase().replace_strict(FLAGS).to_numpy()
    values = cells.cast(pl.Float64, strict=False)
    if mark == "," or values.null_count():
        values = _plain(cells, mark, certain).cast(pl.Float64, strict=False)
    numbers = values.to_numpy()
    for row in np.flatnonzero(~(np.abs(numbers) <= np.finfo(np.float32).max))[:1].tolist():
        raise BcdlError(f"{table.place(row, name)}: {_fault(cells[row], mark)}")
    return numbers


def _plain(cells: pl.Series, mark: str, certain: bool) -> pl.Series:
    """With a decimal point, and nothing between thousands. Null where the other mark remains."""
    other = ",."[mark == ","]
    cell = pl.first().str.replace(_MINUS, "-", literal=True)
    start, decimals = r"^[-+]?[1-9]\d{0,2}", rf"([{mark}]\d+)"
    # 1,234.5 and 1,234,567 are clear. Among decimal points, 1,234 may be a slip for 1.234.
    grouped = (
        rf"{start}([{other}{_SPACERS}]\d{{3}})+{decimals}{'?' if certain else ''}$"
        rf"|{start}(([{other}]\d{{3}}){{2,}}|([{_SPACERS}]\d{{3}})+)$"
    )
    bare = cell.str.replace_all(f"[{other}{_SPACERS}]", "")
    unmarked = ~cell.str.contains(f"[{other}{_SPACERS}]")
    plain = pl.when(unmarked).then(cell).when(cell.str.contains(grouped)).then(bare)
    return cells.to_frame().select(plain.str.replace(",", ".", literal=True)).to_series()


def _fault(cell: str, mark: str) -> str:
    if re.fullmatch(r"[-+]?\d*([.,]\d+)+", cell):
        return (
            f"{cell!r} does not fit the file's other numbers, which have {mark!r} before their "
            f"decimals. Correct it, unless it has thousands marked. {_SAY_WHICH}"
        )
    return (
        f"{cell!r} is no plain number that float32 can hold, in a column of numbers. Put one there "
        "without a unit, or delete the row. In training, data.categorical reads a column as "
        "categories, and data.ignore skips it."
    )

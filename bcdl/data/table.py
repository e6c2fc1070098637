"""A CSV file as named columns of text. Training and prediction share this. No torch is needed."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl

from bcdl.data.columns import tidy
from bcdl.data.wording import listed
from bcdl.errors import BcdlError, require, suggest

MAX_BYTES = 1 << 30
MAX_COLUMNS = 20_000
MAX_CELLS = 250_000_000  # each takes at least 16 bytes while the file is read

_SEPARATORS = ",;\t|"
_HEAD_ROWS = 50  # the header is among these
_HEAD_CHARACTERS = 1 << 22
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Table:
    """Cells are stripped of spaces, and null where empty. Blank rows are left out."""

    path: Path
    separator: str
    names: tuple[str, ...]  # may repeat, and the first is empty if it is an index
    cells: pl.DataFrame
    lines: np.ndarray  # where each row begins, counting from 1 as an editor does

    def __len__(self) -> int:
        return len(self.lines)

    def place(self, row: int, name: str = "") -> str:
        return f"{self.path}, line {self.lines[row]}" + (f", column {name!r}" if name else "")

    @cached_property
    def distinct(self) -> dict[str, pl.Series]:
        """The columns that have a name of their own."""
        counts, named = Counter(self.names), zip(self.names, self.cells, strict=False)
        return {name: cells for name, cells in named if name and counts[name] == 1}

    def column(self, name: str) -> pl.Series:
        if name in self.distinct:
            return self.distinct[name]
        _require_names(self.path, self.names, [name])
        raise BcdlError(
            f"{self.path} has {self.names.count(name)} columns called {name!r}. "
            "Give each its own name in the header."
        )

    def filled(self, name: str) -> pl.Series:
        cells = self.column(name)
        if cells.null_count():
            raise BcdlError(
                f"{self.place(cells.is_null().arg_true()[0], name)}: the value is missing "
                f"({cells.null_count():,} in this column). Fill it in, or delete the row."
            )
        return cells


def read_table(path: Path, wanted: Sequence[str]) -> Table:
    """The names in `wanted` show which row is the header, and what separates its cells."""
    text = _text(path)
    require(text and not text.isspace(), f"{path} is empty.")
    separator, head, start = _head(text, wanted)
    above, header = head[start]
    names = _respelled([*map(tidy, header)], wanted)
    _require_names(path, names, wanted)
    require(
        not _are_values(names),
        f"{path}, line {above + 1}: this row holds values, not names: {listed(names)}. "
        "Add a row above it that names the columns.",
    )
    while not names[-1]:
        names.pop()
    width = max(len(row) for _, row in head[start:])
    check_size(str(path), width, text.count("\n"))
    # polars takes the number of columns from the first row.
    content = (separator * (width - 1) + "\n" + text.split("\n", above)[-1]).encode()
    try:
        cells = pl.read_csv(content, has_header=False, separator=separator, infer_schema=False)[1:]
    except pl.exceptions.PolarsError as error:
        raise _malformed(path, text, separator, above, len(names)) from error
    lines = above + 1 + np.arange(len(cells))
    if '"' in text:  # a quoted cell may run over several lines
        breaks = cells.select(pl.sum_horizontal(pl.all().str.count_matches("\n", literal=True)))
        lines[1:] += breaks.to_series().to_numpy().cumsum(dtype=np.int64)[:-1]
        cells = cells.select(pl.all().str.replace(r'^ +"(.*)" *$', "$1"))  # as in: 1, "red"
    del text, content
    stripped = pl.all().str.strip_chars()
    cells = cells.select(pl.when(stripped != "").then(stripped))
    kept = np.zeros(len(cells), bool)
    for column in cells:
        kept[1:] |= column.is_not_null().to_numpy()[1:]
    require(kept.any(), f"{path} has no rows below its header.")
    table = Table(path, separator, tuple(names), cells.filter(pl.Series(kept)), lines[kept])
    _check_rows(table)
    return table


def check_size(what: str, columns: int, rows: int) -> None:
    require(
        columns <= MAX_COLUMNS and columns * rows <= MAX_CELLS,
        f"{what} has {columns:,} columns in {rows:,} rows. The limits are {MAX_COLUMNS:,} columns "
        f"and {MAX_CELLS:,} cells. Leave some out, or use data=npz, which has no limit.",
    )


def _text(path: Path) -> str:
    try:
        require(path.stat().st_size <= MAX_BYTES, f"{path} passes the 1 GiB limit. Use data=npz.")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise BcdlError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BcdlError(
            f'{path} is not UTF-8 text, at line {line}. Save it as "CSV UTF-8".'
        ) from error


def _rows(text: str, separator: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the number of lines above it. An unreadable row ends them."""
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict
    )
    above = 0
    try:
        for row in reader:
            yield above, row
            above = reader.line_num
    except csv.Error:
        yield above, ['"']


def _head(text: str, wanted: Sequence[str]) -> tuple[str, list[tuple[int, list[str]]], int]:
    """The separator, the first rows, and which of them is the header."""
    choices, text = [], text[:_HEAD_CHARACTERS]
    folded = {*map(str.casefold, wanted)}
    for separator in _SEPARATORS:
        head = [*islice(_rows(text, separator), _HEAD_ROWS)] or [(0, [])]
        names = [[*filter(None, map(tidy, row))] for _, row in head]
        widest = max(map(len, names))
        # Past the first row that is as wide as the data, a match would be a value and no name.
        full = next(i for i, row in enumerate(names) if len(row) == widest)
        for index, row in enumerate(names):
            found = folded & {*map(str.casefold, row)}
            if index <= full or not all(name.isdigit() for name in found):
                merit = (len(found), len(row) > 1, 2 * len(row) > widest, -index, len(row))
                choices.append((merit, separator, head, index))
    return max(choices, key=lambda choice: choice[0])[1:]


def _are_values(names: Sequence[str]) -> bool:
    """Fractions name columns only along an axis, as a spectrum's wavelengths do."""
    numbers = [float(name) for name in names if re.fullmatch(r"-?\d+(\.\d+)?", name)]
    steps = {*np.sign(np.diff(numbers))}
    return len(steps) > 1 and not all(number.is_integer() for number in numbers)


def _respelled(names: list[str], wanted: Sequence[str]) -> list[str]:
    """A wanted name may stand in the header in other capitals."""
    asked, absent = {*wanted}, {name.casefold(): name for name in {*wanted} - {*names}}
    return [name if name in asked else absent.get(name.casefold(), name) for name in names]


def _require_names(path: Path, names: Sequence[str], wanted: Sequence[str]) -> None:
    known = {*names} - {""}
    if missing := [name for name in wanted if name not in known]:
        near = suggest(missing[0], known)
        raise BcdlError(
            f"{path} has no column {listed(missing)}. {near if near.endswith('?') else ''}".strip()
            + f" Its header seems to be: {listed(filter(None, names), 12)}. A row must name the "
            "columns, with commas, semicolons or tabs between."
        )


def _malformed(path: Path, text: str, separator: str, header: int, width: int) -> BcdlError:
    """polars names no line, so the slower reader looks for it."""
    for above, row in _rows(text, separator, strict=True):
        if above >= header and len(row) > width:
            return BcdlError(
                f"{path}, line {above + 1}: there are {len(row)} cells, and the header has "
                f"{width}. Put double quotes around any value that holds {separator!r}."
            )
        if above >= header and row == ['"']:
            break
    else:
        above = text.count("\n", 0, max(0, text.find('"')))
    return BcdlError(
        f"{path}, line {above + 1} or below: a double quote is not closed, or stands inside a "
        "value. Put quotes directly around the whole value, and write those inside it twice."
    )


def _check_rows(table: Table) -> None:
    filled = [i for i, column in enumerate(table.cells) if column.null_count() < len(table)]
    for index in filled[1:]:  # the first may be an index, which pandas and R leave unnamed
        if index >= len(table.names) or not table.names[index]:
            cells = table.cells.to_series(index)
            row = cells.is_not_null().arg_true()[0]
            raise BcdlError(
                f"{table.place(row)}: {cells[row]!r} stands in column "
                f"{index + 1}, which has no name. Name it in the header, or put double quotes "
                f"around any value that holds {table.separator!r}."
            )
    first = table.cells.to_series(filled[0])
    require(
        len(table) == 1 or not _TOTAL.fullmatch(first[-1] or "") or (first == first[-1]).sum() > 1,
        f"{table.place(-1)}: this row holds totals, not an example. Delete it.",
    )

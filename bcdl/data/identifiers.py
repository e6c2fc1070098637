"""Columns that tell whose a row is, or when it was taken. Neither is a feature: categories travel
in the file, and a clock gives away the label of a run and never shows the same time again."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import polars as pl

from bcdl.data.columns import Warn
from bcdl.data.holding_out import ordered
from bcdl.data.numbers import are_flags, holds_numbers
from bcdl.data.table import Table
from bcdl.data.wording import words

_PERSONAL_NAME = re.compile(  # of a column, as its words
    r"^(patient|subject|participant|person|user|customer|client|employee|student|speaker|driver"
    r"|doctor|author|owner|operator|account|contact|who) ?(name|id|no|nr|number|code)?$"
    r"|^(first|last|full|sur|nick|given|family|vor|nach)? ?name$| by$"
    r"|\b(e ?mail|(tele)?phone|mobile|address|street|passport|ssn|iban|login)( no| number)?$"
)
_SOURCE_NAME = re.compile(
    r"\b(uu|gu)?id$|^id\b|^(device|node|unit|recording|session|trial|take)( no| nr| number| name)?$"
)
_PERSONAL_VALUE = (  # telephone and account numbers; addresses on a network; paths; keys
    r"^\+?(\d[\s()./-]{0,2}){9,}$|^(\d{1,3}\.){3}\d{1,3}$|^(\w+://|[A-Z]:\\|~?/\w+/)"
    r"|^[\da-fA-F:-]{16,}$"
)
_CODE = r"^\p{L}+[-_ ]?\d{3,}$"
_FULL_NAME = r"^\p{Lu}[\p{L}.'-]*,?( \p{L}[\p{L}.'-]*){0,2} \p{Lu}[\p{L}.'-]*$"
_DATE = (
    r"^(\d\d?[-/.]\d\d?[-/.]\d\d|\d{4}[-/.]\d\d?[-/.]\d|\d\d?:\d\d:\d\d"
    r"|(\d\d? \w{3,9}|\w{3,9} \d\d?),? \d{4},? \d\d?:\d\d"
    r"|\d{4}-[01]\d$|(0?\d|1[012])[./](19|20)\d\d$)"
)
_TIME_OF_DAY = r"(?i)([0-9][0-9]?):([0-9]{2})(?::([0-9]{2}(?:[.,][0-9]+)?))?(?: ?([ap])m)?"
_DAYS = {"date", "datum", "datetime", "day", "created", "updated", "when"}
_TIMES = {"time", "zeit", "t", "ts", "millis", "seconds", "secs", "elapsed", "tick", "frame"}
_MANY = 10  # different values
_LEAST_GROUPS = 5
_SAMPLE = 10_000  # cells that show what a column holds


class Identifiers:
    """Those among some of a table's columns. In a `log`, even two devices have ids."""

    def __init__(self, table: Table, names: Sequence[str], log: bool = False) -> None:
        named = {name: table.column(name) for name in names if name in table.distinct}
        self.clocks = {n: c for n, c in named.items() if _is_clock(n, c, len(table.names) - 1)}
        self.people = {
            name: cells
            for name, cells in named.items()
            if name not in self.clocks and (_identifies(name, cells) or (log and _is_source(name)))
        }

    def why_left_out(self, name: str) -> str | None:
        kind = "tells the time" if name in self.clocks else "identifies people or things"
        reason = f"it {kind}. To use it, name it in data.features or data.categorical"
        return reason if name in self.clocks or name in self.people else None

    def groups(self, features: Sequence[str], warn: Warn) -> dict[str, np.ndarray]:
        """From the coarsest column of people who have several rows."""
        for name, cells in sorted(self.people.items(), key=lambda item: item[1].n_unique()):
            if name not in features and _LEAST_GROUPS <= cells.n_unique() < 0.9 * cells.count():
                warn(f"Rows with the same {name!r} stay in one split, unless data.split=rows.")
                return {"train": cells.fill_null("").rank("dense").to_numpy()}
        return {}

    def readings(self) -> list[tuple[str, np.ndarray]]:
        """Of each clock that can be read, finest first: in its own units, or for dates seconds."""
        read = ((n, _instants(c.forward_fill().backward_fill())) for n, c in self.clocks.items())
        found = [(name, values) for name, values in read if values is not None]
        return sorted(found, key=lambda clock: -len(np.unique(clock[1])))

    def time(self) -> np.ndarray | None:
        """The rows in the order that they were taken in. A date such as a birthday gives none."""
        for name, cells in self.clocks.items():
            values = _numbers(filled := cells.forward_fill().backward_fill())
            values = filled.rank("dense").to_numpy().astype(float) if values is None else values
            if ordered(values):
                return np.arange(len(values))
            if "time" in name.lower():
                return values.argsort(kind="stable")
        return None


def _identifies(name: str, cells: pl.Series) -> bool:
    """Whether it holds people's names or addresses, or ids. Few enough are kinds of thing."""
    title = " ".join(words(name))
    named, keyed = _PERSONAL_NAME.search(title), re.search(r"\b(uu|gu)?id$|^id\b", title)
    if not (named or keyed) and holds_numbers(cells):
        return False
    values = cells.drop_nulls().unique().sort()
    if are_flags(values):
        return False
    if holds_numbers(values):
        whole = values.str.contains(r"^[+(]?\d[\d ()]*$").all()
        return bool(whole and len(values) > (2 if named else 2 * _MANY) and (named or keyed))
    if named or values.str.contains(r"\w@\w").any():
        return True
    shape = _PERSONAL_VALUE + f"|{_CODE}|{_FULL_NAME}" * (len(values) >= _MANY)
    alike = 2 * int(values.str.contains(shape).sum()) > len(values)
    return len(values) > 2 and bool(keyed or alike)


def _is_source(name: str) -> bool:
    title = " ".join(words(name))
    return bool(_PERSONAL_NAME.search(title) or _SOURCE_NAME.search(title))


def _is_clock(name: str, cells: pl.Series, beside: int) -> bool:
    """`beside` counts the other columns. With few, an even sweep is the quantity under study."""
    cells, title = cells.drop_nulls().head(_SAMPLE), {*words(name)}
    if not len(cells):
        return False
    if "timestamp" in title or (re.match(_DATE, cells[0]) and cells.str.contains(_DATE).all()):
        return True
    values = _numbers(cells)
    if values is None:
        return False
    low, high = values.min(), values.max()
    since_1970 = any(9e8 * unit < low and high < 2.3e9 * unit for unit in (1, 1e3, 1e6, 1e9))
    days = 20_000 < low < high < 60_000 or 1900_00_00 < low < high < 2100_00_00  # or 20240131
    if since_1970 or (days and title & _DAYS):
        return True
    if not ordered(values, _MANY):
        return False
    steps = np.abs(np.diff(values))
    step = np.median(steps)  # 1 numbers the rows, which says nothing of time
    even = beside > 2 and step != 1 and np.mean(np.abs(steps - step) < step / 2) > 0.9
    return bool(even or title & (_TIMES | _DAYS))


def _instants(cells: pl.Series) -> np.ndarray | None:
    if (numbers := _numbers(cells)) is not None:
        return numbers
    with suppress(pl.exceptions.PolarsError):
        return cells.str.to_datetime(time_zone="UTC").dt.epoch("us").to_numpy() / 1e6
    # However a date is spelled, another one is taken for the next day.
    hours, minutes, seconds, half = cells.str.extract_groups(_TIME_OF_DAY).struct.unnest()
    if hours.has_nulls():
        return None
    days, noon = cells.str.replace(_TIME_OF_DAY, "").rle_id(), half.str.to_lowercase() == "p"
    hours = hours.cast(int)
    hours = (hours % 12 + 12 * noon.cast(int)).fill_null(hours) + 24 * days.cast(int)
    seconds = seconds.fill_null("0").str.replace(",", ".").cast(float)
    return (3600 * hours + 60 * minutes.cast(int) + seconds).to_numpy()


def _numbers(cells: pl.Series) -> np.ndarray | None:
    values = cells.cast(pl.Float64, strict=False).to_numpy()
    if np.isnan(values).any():
        values = cells.str.replace(",", ".").cast(pl.Float64, strict=False).to_numpy()
    return values if np.isfinite(values).all() else None

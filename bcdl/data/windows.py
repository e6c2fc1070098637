"""From a log with one reading a row to windows of rows, each within one recording and one split."""

from collections.abc import Mapping, Sequence
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from bcdl.data.arrays import allocate, chunks
from bcdl.data.columns import tidy
from bcdl.data.holding_out import LEAST_RUNS
from bcdl.data.identifiers import Identifiers
from bcdl.data.labels import Targets
from bcdl.data.table import Table
from bcdl.data.wording import listed
from bcdl.errors import require
from bcdl.graph.program import Cutting, Signature

_PAUSE = 5  # usual steps of the clock; a reading or two may be lost within a recording


class Log(NamedTuple):
    order: np.ndarray  # the rows, recording by recording and oldest first
    recordings: np.ndarray  # a number for each row
    remedy: str = ""  # for recordings that its clock has cut too short

    @classmethod
    def of(cls, table: Table, others: Sequence[str], window: int, cutting: Cutting) -> "Log":
        """A recording has one value of each group, and of each column among the `others` that
        names a person or a device. A clock that pauses or starts again ends it too."""
        found = Identifiers(table, others, log=True)
        ids = [cells for cells in found.people.values() if cells.n_unique() <= len(table) / window]
        ids += [table.distinct[name] for name in cutting.groups if name in table.distinct]
        # Several devices may write to one log by turns.
        codes = [cells.fill_null("").rank("dense").to_numpy() for cells in ids]
        order = np.lexsort([np.arange(len(table)), *codes])
        ends, remedy = np.zeros(len(order) - 1, bool), ""
        for code in codes:
            ends |= np.diff(code[order]) != 0
        for name, clock in found.readings()[:1]:
            if (steps := np.diff(clock[order])).any():
                if (usual := np.median(steps[steps != 0])) < 0:  # the newest row comes first
                    order, ends, steps, usual = order[::-1], ends[::-1], -steps[::-1], -usual
                pauses = steps > (pause := cutting.pause or _PAUSE * usual)
                ends |= (steps < 0) | pauses
                remedy = (
                    f" The clock {name!r} jumps by over {pause:g} in {pauses.sum():,} places. If "
                    "readings only come in bursts, train with a longer data.pause."
                ) * bool(pauses.any())
        return cls(order, np.r_[0, ends.cumsum()][order.argsort()], remedy)

    def cut_by(self, values: np.ndarray) -> "Log":
        """A recording also ends where these change."""
        rows = np.column_stack([self.recordings, values])[self.order]
        ends = (rows[1:] != rows[:-1]).any(1)
        return self._replace(recordings=np.r_[0, ends.cumsum()][self.order.argsort()])

    def are_enough(self, classes: np.ndarray) -> bool:
        """Whether each split can have whole recordings of the usual class."""
        firsts = np.unique(self.recordings, return_index=True)[1]
        return bool(np.median(np.unique(classes[firsts], return_counts=True)[1]) >= LEAST_RUNS)

    def starts(self, window: int, stride: int) -> np.ndarray:
        """Of its windows, as places in `order`."""
        recordings, places = self.recordings[self.order], np.arange(len(self.order))
        first, stop = (np.searchsorted(recordings, recordings, side) for side in ("left", "right"))
        return np.flatnonzero(((places - first) % stride == 0) & (places + window <= stop))


def framed(readings: np.ndarray, starts: np.ndarray, window: int) -> np.ndarray:
    """Windows of a matrix's rows, each of the shape (columns, window)."""
    windows = allocate((len(starts), readings.shape[1], window), np.float32)
    for rows in chunks(windows):
        windows[rows] = readings[starts[rows, None] + np.arange(window)].swapaxes(1, 2)
    return windows


def cut(table: Table, readings: np.ndarray, signature: Signature) -> tuple[np.ndarray, np.ndarray]:
    """A new log, as its model's was cut: windows that do not overlap, and the last row of each."""
    window, features = signature.window, {column.name for column in signature.columns}
    log = Log.of(table, [x for x in table.names if x not in features], window, signature.cutting)
    starts = log.starts(window, window)
    require(
        len(starts), f"No recording in {table.path} has one window's {window} rows.{log.remedy}"
    )
    return framed(readings[log.order], starts, window), log.order[starts + window - 1]


def table_of(frame: Any, rows: int) -> Table:
    """Of a DataFrame or a mapping of columns, as if it had been read from a file."""
    keys = frame if isinstance(frame, Mapping) else frame.columns
    columns = ((tidy(key), np.asarray(frame[key])) for key in keys)
    cells = pl.DataFrame({name: x.astype(str) for name, x in columns if x.shape == (rows,)})
    return Table(Path("the table"), "", tuple(cells.columns), cells, np.arange(rows))


def check_window(window: int | None, stride: int | None, pause: float | None) -> None:
    require(pause is None or 0 < pause < inf, f"data.pause={pause} must be above 0.")
    require(window or not pause, "data.pause ends the recordings of a log. Add data.window=N.")
    require(window is None or window > 1, f"data.window={window} must be 2 or more rows.")
    require(stride is None or stride > 0, f"data.stride={stride} must be 1 or more rows.")
    require(window or not stride, "data.stride is the step between windows. Add data.window=N.")


def windowed(
    logs: Mapping[str, Log],
    inputs: Mapping[str, np.ndarray],
    targets: Targets,
    rows: Mapping[str, np.ndarray],
    window: int,
    stride: int,
) -> tuple[dict[str, np.ndarray], Targets]:
    """For each split, the windows within its `rows`. Each has the target of its last row."""
    windows, answers = {}, {}
    for split, chosen in rows.items():
        part = split if split in logs else "train"
        inside = np.isin(np.arange(len(inputs[part])), chosen)
        log = logs[part].cut_by(inside)
        starts = log.starts(window, stride)
        starts = starts[inside[log.order[starts]]]
        longest = np.bincount(log.recordings[inside]).max()
        require(
            len(starts),
            f"No window of {window} rows fits the {split} data, whose longest stretch of one "
            f"recording has {longest}. A recording ends where the class, the group or an id "
            "changes, and where the clock jumps. Lower data.window, or give longer recordings."
            + log.remedy,
        )
        windows[split] = framed(inputs[part][log.order], starts, window)
        answers[split] = targets.values[part][log.order[starts + window - 1]]
    if targets.task.has_classes:
        names = np.array(targets.task.named(max(targets.outputs, 2)))
        lost = np.setdiff1d(targets.values["train"], answers["train"])
        require(
            not len(lost),
            f"No window of {window} rows fits the training recordings of {listed(names[lost])}. "
            "Lower data.window, or give longer recordings of each class.",
        )
    return windows, targets._replace(values=answers)

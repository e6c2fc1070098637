"""From a log with one reading a row to windows of rows, each within one recording and one split."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bcdl.data.columns import framed
from bcdl.data.holding_out import LEAST_RUNS
from bcdl.data.identifiers import Identifiers
from bcdl.data.labels import Targets
from bcdl.data.table import Table
from bcdl.data.wording import listed
from bcdl.errors import require

_PAUSE = 5  # usual steps of the clock; a reading or two may be lost within a recording


class Log(NamedTuple):
    order: np.ndarray  # the rows, recording by recording and oldest first
    recordings: np.ndarray  # a number for each row

    @classmethod
    def of(
        cls, table: Table, others: Sequence[str], window: int, keys: Sequence[np.ndarray] = ()
    ) -> "Log":
        """A recording has one value of each of the `keys`, and of each column among the `others`
        that names a person or a device. A clock that pauses or starts again ends it too."""
        found = Identifiers(table, others)
        ids = (cells.fill_null("").rank("dense").to_numpy() for cells in found.people.values())
        keys = [*keys, *(each for each in ids if each.max() <= len(each) / window)]
        # Several devices may write to one log by turns.
        codes = [np.unique(key, return_inverse=True)[1] for key in keys]
        order = np.lexsort([np.arange(len(table)), *codes])
        ends = np.zeros(len(order) - 1, bool)
        for code in codes:
            ends |= np.diff(code[order]) != 0
        for clock in found.readings()[:1]:
            if (steps := np.diff(clock[order])).any():
                if (usual := np.median(steps[steps != 0])) < 0:  # the newest row comes first
                    order, ends, steps, usual = order[::-1], ends[::-1], -steps[::-1], -usual
                ends |= (steps < 0) | (steps > _PAUSE * usual)
        return cls(order, np.r_[0, ends.cumsum()][order.argsort()])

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


def check_window(window: int | None, stride: int | None) -> None:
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
            "changes, and where the clock jumps. Lower data.window, or give longer recordings.",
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

"""Paths, commands and tables, as the terminal shows them."""

import errno
import os
import shlex
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bcdl.errors import BcdlError, printable

if TYPE_CHECKING:  # it brings numpy, and `bcdl --help` must be quick
    from bcdl.tasks.scores import Metrics

_MOST_PARTS = 20
_REMEDIES = {
    errno.EROFS: "Write in another folder with out=DIR. To resume a job, copy its folder first.",
    errno.EACCES: "Change its permissions, or write in another folder with out=DIR.",
    errno.ENOSPC: "Free some space, or write in another folder with out=DIR.",
}


def shown(path: Path | str) -> str:
    """A path for people."""
    return printable(shortened(path))


def shortened(path: Path | str) -> str:
    """The same path, relative if it lies below the working folder."""
    path, here = Path(path), Path.cwd()
    short = str(path.relative_to(here) if path.is_relative_to(here) else path)
    return str(path) if short.startswith("~") else short  # which would be read as a home folder


def command_line(*words: str, **paths: Path | str) -> str:
    """A command that can be pasted into a shell."""
    parts = ["bcdl", *words, *(f"{key}={shown(path)}" for key, path in paths.items())]
    return subprocess.list2cmdline(parts) if os.name == "nt" else shlex.join(parts)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    """The first `left` columns hold text. The rest hold numbers, and line up on the right."""
    lines = [list(map(printable, line)) for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        print(f"  {'  '.join(cells)}".rstrip())


def percent(error: float | None) -> str:
    return "" if error is None else f"{error:.2f}%"


def dashed(counts: Iterable[int]) -> str:
    """A count for each layer, written as papers do: 784-300-100. A deep net's is abridged."""
    parts = list(map(str, counts))
    return "-".join(parts if len(parts) <= 8 else [*parts[:4], "...", *parts[-3:]])


def printable_lines(message: object) -> str:
    """As `printable`, for a message that may have several lines."""
    return "\n".join(map(printable, str(message).split("\n")))


def print_parts(columns: Mapping[str, "Metrics"]) -> None:
    """Each class's recall, or each output's RMSE and R², unless there are too many to read."""
    figures = {
        f"{title} {name}": {part: form.format(value) for part, value in values.items()}
        for name, form in (("recall", "{:.1f}%"), ("rmse", "{:.4g}"), ("r2", "{:.3f}"))
        for title, metrics in columns.items()
        if (values := getattr(metrics, name))
    }
    parts = list(next(iter(figures.values())))
    if len(parts) <= _MOST_PARTS:
        print()
        rows = ([printable(part), *(each[part] for each in figures.values())] for part in parts)
        print_table(["", *figures], rows)


def describe(error: Exception) -> str:
    """The cause, and the remedy where there is one."""
    if isinstance(error, OSError) and error.strerror:
        place = f"Cannot use {shown(os.fsdecode(error.filename))}: " if error.filename else ""
        return f"{place}{error.strerror}. {_REMEDIES.get(error.errno or 0, '')}".strip()
    return str(error) if isinstance(error, BcdlError) else f"{type(error).__name__}: {error}"

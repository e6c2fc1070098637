"""Paths, commands, tables and errors, as the terminal shows them."""

import errno
import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bcdl.errors import BcdlError, printable

if TYPE_CHECKING:  # it brings numpy, and `bcdl --help` must be quick
    from bcdl.tasks.scores import Metrics

_MOST_PARTS, _MOST_NAMES = 20, 40
# torch has a class for this on CUDA alone. Elsewhere only the words of a RuntimeError tell.
_NO_MEMORY = re.compile(
    r"DefaultCPUAllocator|out of memory|bad_alloc|ALLOC_FAILED|size calculation overflowed"
)
_MEASURES = (("recall", "recall", "{:.1f}%"), ("rmse", "RMSE", "{:,.5g}"), ("r2", "R²", "{:.3f}"))
_REMEDIES = {
    errno.EROFS: "Write in another folder with out=DIR. To resume a job, copy its folder first.",
    errno.EEXIST: "Write in another folder with out=DIR.",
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


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" if names[_MOST_NAMES:] else ""
    return printable(", ".join(names[:_MOST_NAMES])) + more


def printable_lines(message: object) -> str:
    """As `printable`, for a message that may have several lines."""
    return "\n".join(map(printable, str(message).split("\n")))


def by_part(sources: Mapping[str, "Metrics | None"]) -> tuple[list[str], list[list[str]]]:
    """The headings and rows of each class's recall, or of each output's RMSE and R²."""
    columns = {
        f"{source} {title}": {part: form.format(value) for part, value in values.items()}
        for name, title, form in _MEASURES
        for source, metrics in sources.items()
        if (values := getattr(metrics, name, None))
    }
    parts = dict.fromkeys(part for column in columns.values() for part in column)
    return [*columns], [
        [part, *(each.get(part, "") for each in columns.values())] for part in parts
    ]


def print_parts(sources: Mapping[str, "Metrics | None"]) -> None:
    headings, rows = by_part(sources)
    if 0 < len(rows) <= _MOST_PARTS:
        print()
        print_table(["", *headings], rows)


def has_remedy(error: Exception) -> bool:
    """Whether a user can mend it. Any other error is a fault of bcdl's, and gets its traceback."""
    return isinstance(error, BcdlError | OSError) or _out_of_memory(error)


def describe(error: Exception) -> str:
    """The cause, and the remedy where there is one."""
    if _out_of_memory(error):
        return (
            "There is not enough memory. Use a larger machine, or in a job lower train.batch_size "
            "and tune.batch_size, the net's sizes (net.hidden, net.widths), or data.size."
        )
    if isinstance(error, OSError) and error.strerror:
        place = f"Cannot use {shown(os.fsdecode(error.filename))}: " if error.filename else ""
        return f"{place}{error.strerror}. {_REMEDIES.get(error.errno or 0, '')}".strip()
    return str(error) if isinstance(error, BcdlError) else f"{type(error).__name__}: {error}"


def _out_of_memory(error: BaseException | None) -> bool:
    """Looks at causes too: an error inside a user's net arrives wrapped in a message."""
    return error is not None and (
        isinstance(error, MemoryError)
        or (isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error))))
        or _out_of_memory(error.__cause__)
    )

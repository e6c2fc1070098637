"""Progress with the time left: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

_BAR_AFTER_SECONDS = 1
_SECONDS_A_LINE = 30

if TYPE_CHECKING:
    Bar = tqdm[Any]
else:
    Bar = tqdm


class _Lines(Bar):
    """Prints what the bar would say, without drawing over it."""

    _printed: float | None = None

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        now = time.monotonic()
        if self._printed is None:
            self._printed = now
        elif msg is None and now - self._printed >= _SECONDS_A_LINE:
            self._printed = now
            print(self, file=sys.stderr, flush=True)

    def moveto(self, n: int) -> None:
        pass


def progress(
    iterable: Iterable[Any] | None = None,
    description: str = "",
    total: float | None = None,
    unit: str = "step",
    initial: float = 0,
) -> Bar:
    """A tqdm that stays silent for quick work, and leaves no line behind."""
    options: Any = {"total": total, "unit": unit, "initial": initial, "leave": False}
    if sys.stderr is None or sys.stderr.isatty() or "ipykernel" in sys.modules:
        return tqdm(iterable, description, delay=_BAR_AFTER_SECONDS, **options)
    return _Lines(iterable, description, ncols=0, **options)

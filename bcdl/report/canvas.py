"""The look that every figure shares, and putting figures into the page."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

INK, MUTED, RULE = "#1f2933", "#66727f", "#e4e8ec"
BLUE, ORANGE = "#1f66b3", "#d9651a"
COLOURS = (
    *(BLUE, ORANGE, "#23915c", "#c23b6b", "#7a55c2", "#b8900a"),
    *("#149bb0", "#8a5a3c", "#4b5563", "#7fa81e", "#e07bc3"),
)

_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.color": INK,
    "text.parse_math": False,  # a $ in a name is a dollar sign
    "svg.fonttype": "none",  # the browser sets the text, and has fonts for every script
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.hashsalt": "bcdl",
    "axes.edgecolor": MUTED,
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": RULE,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "legend.frameon": False,
}


@contextmanager
def styled() -> Iterator[None]:
    """Draw and save figures inside this."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def panels(count: int, columns: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    """A figure of `count` panels, each of `size` inches."""
    rows = -(-count // columns)
    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def printable(text: str) -> str:
    """SVG is XML, which has no way to write a control character."""
    return "".join(char if char.isprintable() else " " for char in text)


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


class Gallery(dict[str, bytes]):
    """The figures' files, by name."""

    def add(self, name: str, figure: Figure, for_print: bool = False) -> str:
        """Returns the figure as the page embeds it."""
        undated = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}}
        for kind in ("svg", "pdf") if for_print else ("svg",):
            buffer = io.BytesIO()
            figure.savefig(buffer, format=kind, metadata=undated[kind])
            self[f"{name}.{kind}"] = buffer.getvalue()
        return data_uri(self[f"{name}.svg"], "svg+xml")

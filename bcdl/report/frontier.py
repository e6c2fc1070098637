"""File size against error, from plain points."""

from collections.abc import Iterable, Sequence
from itertools import cycle
from math import inf
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter
from matplotlib.transforms import Bbox

from bcdl.report.canvas import COLOURS, INK, MUTED, panels, printable


class Point(NamedTuple):
    label: str
    size: float  # bytes
    error: float  # percent
    series: str = ""  # shares a frontier, and a colour or else a marker
    published: bool = False
    size_spread: float = 0
    error_spread: float = 0
    method: str = ""  # what its own colour stands for
    colour: str = ""
    untuned: tuple[float, float] | None = None  # size and error
    worse: bool = False  # than its model, by the check; never on a frontier


# Ullrich et al. give rates, which are divided here into the dense nets' bytes.
PUBLISHED_MNIST = (
    Point("Han 2016", 27_000, 1.58, "lenet300", published=True),
    Point("Ullrich 2017", 1_066_440 / 64, 1.94, "lenet300", published=True),
    Point("Oktay 2020", 8_560, 1.9, "lenet300", published=True),
    Point("Han 2016", 44_000, 0.74, "lenet5", published=True),
    Point("Ullrich 2017", 1_724_320 / 162, 0.97, "lenet5", published=True),
    Point("Oktay 2020", 2_840, 1.0, "lenet5", published=True),
    Point("Havasi 2019", 1_520, 0.96, "lenet5", published=True),
    Point("Havasi 2019", 3_030, 0.69, "lenet5", published=True),
)
_MARKERS, _WORSE = "os^vP*", "#c62828"
# Where a label may stand, in steps right and up. Corners come first: they miss bars and frontier.
_PLACES = ((1, 1), (-1, -1), (1, -1), (-1, 1), (1, 0), (-1, 0), (0, 1), (0, -1), (0, 2), (0, -2))


def frontier(points: Iterable[Point]) -> list[Point]:
    """The points that no other beats in both size and error, smallest first."""
    best: list[Point] = []
    for point in sorted(points, key=lambda point: (point.size, point.error)):
        if not point.worse and point.error < (best[-1].error if best else inf):
            best.append(point)
    return best


def size_against_error(
    points: Sequence[Point], inches: tuple[float, float] = (10, 4.8), measure: str = "test error"
) -> Figure:
    """Each series has a frontier through its own points, which leaves published ones out."""
    figure, (axes,) = panels(1, 1, inches)
    methods = {point.method: point.colour for point in points if point.colour}
    legend = [_key(printable(method), "o", colour, colour) for method, colour in methods.items()]
    styles = (
        ((MUTED, m) for m in cycle(_MARKERS)) if methods else ((c, "o") for c in cycle(COLOURS))
    )
    for series, (colour, marker) in zip(
        dict.fromkeys(p.series for p in points), styles, strict=False
    ):
        members = [point for point in points if point.series == series]
        own = [point for point in members if not (point.published or point.worse)]
        sizes = sorted(point.size for point in own)
        errors = [min(point.error for point in own if point.size <= size) for size in sizes]
        axes.step(sizes, errors, where="post", color=colour, alpha=0.45, linewidth=1.5)
        for point in members:
            style = (_WORSE, "x") if point.worse else (point.colour or colour, marker)
            _mark(axes, point, *style)
        legend.append(_key(printable(series), marker, colour, colour))
    legend.append(Line2D([], [], color=MUTED, alpha=0.6, label="frontier"))
    if any(point.untuned for point in points):
        legend.append(_key("before tuning", "o", MUTED, "white"))
    if any(point.worse for point in points):
        legend.append(_key("worse", "x", _WORSE, _WORSE))
    if any(point.published for point in points):
        legend.append(_key("published", "D", MUTED, "white"))
    figure.legend(
        legend, [str(key.get_label()) for key in legend], loc="outside upper right", ncols=6
    )
    axes.set(xscale="log", xlabel="file size", ylabel=f"{measure} (%)")
    sizes = [point.size for point in points] + [p.untuned[0] for p in points if p.untuned]
    sizes += [max(p.size / 4, p.size + side * p.size_spread) for p in points for side in (-1, 1)]
    axes.set_xlim(min(sizes) / 1.8, max(sizes) * 1.8)
    axes.margins(y=0.12)
    axes.set_ylim(bottom=max(0, axes.get_ylim()[0]))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # labels are placed for this layout
    _label(axes, points)
    return figure


def _mark(axes: Axes, point: Point, colour: str, marker: str) -> None:
    if point.untuned:
        sizes, errors = zip(point.untuned, (point.size, point.error), strict=True)
        hollow: Any = {"marker": marker, "markevery": [0], "markerfacecolor": "white"}
        axes.plot(sizes, errors, linestyle=":", color=colour, linewidth=0.8, **hollow)
    axes.errorbar(
        point.size,
        point.error,
        point.error_spread or None,
        point.size_spread or None,
        marker="D" if point.published else marker,
        markersize=5.5 if point.published else 7,
        markerfacecolor="white" if point.published else colour,
        color=colour,
        elinewidth=1,
    )


def _key(label: str, marker: str, edge: str, face: str) -> Line2D:
    return Line2D(
        [], [], linestyle="", marker=marker, color=edge, markerfacecolor=face, label=label
    )


def _label(axes: Axes, points: Sequence[Point]) -> None:
    """Puts each label where it covers the fewest points and earlier labels."""
    centres = axes.transData.transform([(point.size, point.error) for point in points])
    taken = [Bbox([centre, centre]).padded(5) for centre in centres]
    for point in (point for point in points if point.label):
        text = axes.annotate(
            printable(point.label),
            (point.size, point.error),
            (0, 0),
            textcoords="offset points",
            ha="center",
            va="center",
            fontsize=8,
            color=MUTED if point.published else INK,
        )
        box, scale = text.get_window_extent(), axes.figure.dpi / 72
        shifts = [
            (x * (box.width / 2 + (6 if y else 9)), y * (box.height / 2 + (3 if x else 8)))
            for x, y in _PLACES
        ]
        x, y = min(shifts, key=lambda shift: _clashes(box.translated(*shift), taken, axes.bbox))
        text.set_position((x / scale, y / scale))
        taken.append(box.translated(x, y))


def _clashes(box: Bbox, taken: list[Bbox], frame: Bbox) -> int:
    outside = not (frame.contains(box.x0, box.y0) and frame.contains(box.x1, box.y1))
    return box.count_overlaps(taken) + 2 * outside

"""`write_report`: a page, tables and figures for every job under a folder."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import cycle
from math import isnan
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure
from tqdm import tqdm

from bcdl.errors import require
from bcdl.report.canvas import COLOURS, Gallery, styled
from bcdl.report.details import draw_details
from bcdl.report.figures import Curve, history, learning_curves
from bcdl.report.frontier import PUBLISHED_MNIST, Point, frontier, size_against_error
from bcdl.report.jobs import DAMAGE, Absent, Json, read_jobs, relative
from bcdl.report.results import Group, group, join
from bcdl.report.tables import as_csv, as_latex, summary_as_csv
from bcdl.storage import write_atomically
from bcdl.tasks import Kind

FILES = ("report.html", "results.csv", "results_summary.csv", "results_summary.tex")
FIGURES = "report_figures"


def write_report(runs: Path, out: Path) -> list[Path]:
    runs = runs.resolve()
    stages, absent = read_jobs(runs)
    require(stages or absent, f"There are no jobs under {runs}. Run `bcdl run`, or give runs=DIR.")
    groups, gallery = group(join(stages)), Gallery()
    with styled():
        page = _page(groups, absent, runs, gallery)
    contents = (
        page.encode(errors="backslashreplace"),
        as_csv(groups, absent, runs),
        summary_as_csv(groups),
        as_latex(groups).encode(),
    )
    files = {out / name: content for name, content in zip(FILES, contents, strict=True)}
    for path, content in (files | {out / FIGURES / n: c for n, c in gallery.items()}).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    return [*files, *([out / FIGURES] if gallery else [])]


def _page(groups: list[Group], absent: list[Absent], runs: Path, gallery: Gallery) -> str:
    environment = Environment(
        loader=PackageLoader("bcdl.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["relative"] = lambda folder: relative(folder, runs)
    environment.filters["number"] = _number
    titles = {
        result: f"row{row.number}-run{number}"
        for row in groups
        for number, result in enumerate(row.results, 1)
    }
    progress = tqdm(titles.items(), "Drawing", leave=False, disable=None)
    methods = dict.fromkeys(row.choices["model"] for row in groups)
    colours = dict(zip(methods, cycle(COLOURS)))
    charts = _size_charts(groups, colours, gallery)
    curves: list[str] = []
    for regression in (False, True):  # their errors and losses cannot share an axis
        rows = [row for row in groups if (row.task == "regression") == regression]
        if lines := _curves(rows, colours):
            figure = learning_curves(list(lines.values()), regression)
            curves.append(gallery.add(f"curves{len(curves) + 1}", figure, for_print=True))
    return environment.get_template("page.html").render(
        title=runs.name,
        groups=groups,
        absent=absent,
        untuned=any(row.spread("untuned_bytes") for row in groups),
        unfamiliar=any(row.spread("auroc") for row in groups),
        charts=charts,
        on_frontier={row for chart in charts for row in chart["frontier"]},
        curves=curves,
        details={result: draw_details(result, gallery, title) for result, title in progress},
    )


def _number(value: object, digits: int = 0, unit: str = "") -> str:
    known = isinstance(value, int | float) and not isnan(value)
    return f"{value:,.{digits}f}{unit}" if known else "\N{EN DASH}"


def _size_charts(groups: list[Group], colours: dict[str, str], gallery: Gallery) -> list[Json]:
    """One for each test set, since errors on different ones do not compare."""
    by_data: dict[tuple[Any, ...], dict[Point, Group]] = defaultdict(dict)
    for row in groups:
        size, error = row.spread("bytes"), row.spread("file_test_error")
        if size and error and (stage := row.results[0].compress):
            data = {key.removeprefix("data."): v for key, v in stage.keys("data").items()}
            keys = [f"{key}={data[key]}" for key in ("path", "limit") if key in data]
            name = str(stage.record.choices.get("data"))
            key = (name, " ".join(keys), row.task, stage.record.data_hash, data.get("test_size"))
            point = Point(f"{row.number} {row.name}", size.mean, error.mean, row.choices["net"])
            before = row.spread("untuned_bytes"), row.spread("untuned_test_error")
            point = point._replace(
                worse=bool(row.worse),
                size_spread=size.deviation or 0,
                error_spread=error.deviation or 0,
                method=row.choices["model"] or "trained weights",
                colour=colours[row.choices["model"]],
                untuned=(before[0].mean, before[1].mean) if before[0] and before[1] else None,
            )
            by_data[key][point] = row
    return [
        _size_chart(name, keys, task, rows, partial(gallery.add, f"sizes{number}", for_print=True))
        for number, ((name, keys, task, *_), rows) in enumerate(by_data.items(), 1)
    ]


def _size_chart(
    data: str, keys: str, task: Kind, rows: dict[Point, Group], embedded: Callable[[Figure], str]
) -> Json:
    nets = {point.series for point in rows}
    published = list(PUBLISHED_MNIST) if (data, task) == ("mnist", "classification") else []
    published = [point for point in published if point.series in nets] or published
    measure = "test variance unexplained" if task == "regression" else "test error"
    edges = [frontier(point for point in rows if point.series == net) for net in nets]
    return {
        "title": f"{data} {keys}".strip(),
        "figure": embedded(size_against_error([*rows, *published], measure=measure)),
        "measure": measure,
        "published": bool(published),
        "worse": any(point.worse for point in rows),
        "frontier": [rows[point] for edge in edges for point in edge],
    }


def _curves(groups: list[Group], colours: dict[str, str]) -> dict[Group, Curve]:
    """One for each set of trainings, which several compressions may share."""
    curves: dict[Group, Curve] = {}
    drawn: set[frozenset[Path]] = {frozenset()}
    for row in groups:
        trainings = {r.train.folder: r.train.result for r in row.results if r.train}
        if frozenset(trainings) not in drawn:
            drawn.add(frozenset(trainings))
            with suppress(*DAMAGE):  # a run without a history still has its numbers
                values = history([result.epochs for result in trainings.values()])
                colour = colours[row.choices["model"]]
                alike = sum(curve.colour == colour for curve in curves.values())
                curves[row] = Curve(f"{row.number} {row.name}", colour, alike, values)
    return curves

"""`write_report`: one page and one CSV file for every job under a folder."""

from collections import defaultdict
from contextlib import suppress
from math import isnan
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader
from tqdm import tqdm

from bcdl.errors import require
from bcdl.report.canvas import COLOURS, embedded, styled
from bcdl.report.details import draw_details
from bcdl.report.figures import Curve, history, learning_curves
from bcdl.report.frontier import PUBLISHED_MNIST, Point, frontier, size_against_error
from bcdl.report.jobs import DAMAGE, Absent, Json, read_jobs, relative
from bcdl.report.results import Group, group, join
from bcdl.report.spreadsheet import as_csv
from bcdl.storage import write_atomically
from bcdl.tasks import Kind


def write_report(runs: Path, out: Path) -> list[Path]:
    runs = runs.resolve()
    stages, absent = read_jobs(runs)
    require(stages or absent, f"There are no jobs under {runs}. Run `bcdl run`, or give runs=DIR.")
    groups = group(join(stages))
    with styled():
        page = _page(groups, absent, runs)
    files = {
        out / "report.html": page.encode(errors="backslashreplace"),
        out / "results.csv": as_csv(groups, absent, runs),
    }
    out.mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        write_atomically(path, content)
    return list(files)


def _page(groups: list[Group], absent: list[Absent], runs: Path) -> str:
    environment = Environment(
        loader=PackageLoader("bcdl.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["relative"] = lambda folder: relative(folder, runs)
    environment.filters["number"] = _number
    results = [result for row in groups for result in row.results]
    progress = tqdm(results, "Drawing", leave=False, disable=None)
    charts, curves = _size_charts(groups), []
    for regression in (False, True):  # their errors and losses cannot share an axis
        if lines := _curves([row for row in groups if (row.task == "regression") == regression]):
            curves.append((lines, embedded(learning_curves(list(lines.values()), regression))))
    return environment.get_template("page.html").render(
        title=runs.name,
        groups=groups,
        absent=absent,
        charts=charts,
        on_frontier={row for chart in charts for row in chart["frontier"]},
        curves=curves,
        details={result: draw_details(result) for result in progress},
    )


def _number(value: object, digits: int = 0, unit: str = "", form: str = "f") -> str:
    known = isinstance(value, int | float) and not isnan(value)
    return f"{value:,.{digits}{form}}{unit}" if known else "\N{EN DASH}"


def _size_charts(groups: list[Group]) -> list[Json]:
    """One for each test set, since errors on different ones do not compare."""
    by_data: dict[tuple[Any, ...], dict[Point, Group]] = defaultdict(dict)
    for row in groups:
        size, error = row.spread("bytes"), row.spread("file_test_error")
        if size and error and (stage := row.results[0].compress):
            data = stage.config.get("data") or {}
            keys = [f"{k}={data[k]}" for k in ("path", "limit") if data.get(k) is not None]
            name = str(stage.record.choices.get("data"))
            key = (name, " ".join(keys), row.task, stage.record.data_hash, data.get("test_size"))
            point = Point(f"{row.number} {row.name}", size.mean, error.mean, row.choices["net"])
            point = point._replace(
                size_spread=size.deviation or 0, error_spread=error.deviation or 0
            )
            by_data[key][point] = row
    return [_size_chart(name, keys, task, rows) for (name, keys, task, *_), rows in by_data.items()]


def _size_chart(data: str, keys: str, task: Kind, rows: dict[Point, Group]) -> Json:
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
        "frontier": [rows[point] for edge in edges for point in edge],
    }


def _curves(groups: list[Group]) -> dict[Group, Curve]:
    """One for each set of trainings, which several compressions may share."""
    curves: dict[Group, Curve] = {}
    drawn: set[frozenset[Path]] = {frozenset()}
    for row in groups:
        trainings = {r.train.folder: r.train.result for r in row.results if r.train}
        if frozenset(trainings) not in drawn:
            drawn.add(frozenset(trainings))
            with suppress(*DAMAGE):  # a run without a history still has its numbers
                values = np.stack([history(result.epochs) for result in trainings.values()])
                lap, index = divmod(len(curves), len(COLOURS))
                curves[row] = Curve(COLOURS[index], lap % 2 == 1, values)
    return curves

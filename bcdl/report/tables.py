"""The CSV files, with a line for each result or for each row of the page, and the LaTeX table."""

import csv
import io
import json
import re
from pathlib import Path

from bcdl.report.canvas import printable
from bcdl.report.jobs import Absent, Json, relative
from bcdl.report.results import CHOICES, Group, Result, Spread

_COLUMNS = (
    *("group", "status", *CHOICES, "settings", "seed"),
    *("test_error", "val_error", "nll", "ece", "file_test_error", "file_val_error"),
    *("bytes", "dense_bytes", "rate", "macs", "dense_macs", "epoch_seconds"),
    *("folder", "trained_in", "class_names", "message"),
    *("task", "balanced_error", "file_balanced_error", "mean_r2", "file_mean_r2"),
    *("untuned_bytes", "untuned_test_error", "test_entropy", "unfamiliar_entropy", "auroc"),
)
# A spreadsheet reads text that starts so as a formula, a number or a date.
_NOT_TEXT = re.compile(r"[\s\d=+\-@\uff1d\uff0b\uff0d\uff20]")
_IN_LATEX = (  # the metric, its heading, and its digits
    ("test_error", r"Error (\%)", 2),
    ("nll", "NLL", 3),
    ("auroc", "AUROC", 3),
    ("untuned_bytes", "Untuned bytes", 0),
    ("untuned_test_error", r"Untuned error (\%)", 2),
    ("bytes", "File bytes", 0),
    ("file_test_error", r"File error (\%)", 2),
)
_SPELLED = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    **{char: f"{{{char}}}" for char in "[]*-`'"},  # no option of \\, and no ligature
    **{"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
}


def as_csv(groups: list[Group], absent: list[Absent], runs: Path) -> bytes:
    rows = [
        _row(group, result, runs) | {"status": status or ("worse" if result.worse else "finished")}
        for group in groups
        for status, results in (("", group.results), ("repeated", group.repeated))
        for result in results
    ]
    rows += [
        {"status": job.status, "folder": relative(job.folder, runs), "message": job.reason}
        for job in absent
    ]
    return _written(_COLUMNS, rows)


def summary_as_csv(groups: list[Group]) -> bytes:
    metrics = [metric for metric in _COLUMNS if any(group.spread(metric) for group in groups)]
    rows = []
    for group in groups:
        row: Json = {"group": group.number, **group.choices, "seeds": len(group.results)}
        row |= {"settings": " ".join(group.differences), "worse": group.worse}
        for metric in metrics:
            if spread := group.spread(metric):
                row |= {f"{metric}_mean": spread.mean, f"{metric}_std": spread.deviation}
        rows.append(row)
    figures = (f"{metric}_{part}" for metric in metrics for part in ("mean", "std"))
    return _written(("group", *CHOICES, "settings", "seeds", *figures, "worse"), rows)


def as_latex(groups: list[Group]) -> str:
    columns = [column for column in _IN_LATEX if any(group.spread(column[0]) for group in groups)]

    def line(cells: list[str]) -> str:
        return " & ".join(cells) + r" \\"

    rows = (
        [
            _text(" ".join([group.name, *group.differences, *["(worse)"] * bool(group.worse)])),
            *(_text(group.choices[key]) for key in ("net", "data")),
            str(len(group.results)),
            *(_figure(group.spread(metric), digits) for metric, _, digits in columns),
        ]
        for group in groups
    )
    lines = [
        r"% Needs \usepackage{booktabs}. Mean and standard deviation over seeds, on the test set.",
        "% A regression's error is the share of its variance that is unexplained.",
        rf"\begin{{tabular}}{{lll{'r' * (1 + len(columns))}}}",
        r"\toprule",
        line(["Model", "Net", "Data", "Seeds", *(heading for _, heading, _ in columns)]),
        r"\midrule",
        *map(line, rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _text(text: str) -> str:
    return "".join(_SPELLED.get(char, char) for char in printable(text))


def _figure(spread: Spread | None, digits: int) -> str:
    if spread is None:
        return "--"
    numbers = (f"{n:,.{digits}f}" for n in (spread.mean, spread.deviation) if n is not None)
    return "$" + r" \pm ".join(numbers).replace(",", "{,}") + "$"


def _written(columns: tuple[str, ...], rows: list[Json]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    # Without the byte-order mark, Excel reads the file in the local code page.
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


def _row(group: Group, result: Result, runs: Path) -> Json:
    row: Json = {
        "group": group.number,
        **result.choices,
        "settings": " ".join(group.differences),
        "seed": result.stages[0].record.seed,
        "task": result.task,
        **result.metrics,
        "folder": relative(result.folder, runs),
    }
    if result.train:
        row["trained_in"] = relative(result.train.folder, runs)
        names = result.train.result.class_names
        row["class_names"] = json.dumps(names, ensure_ascii=False)
    return row


def _cell(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _NOT_TEXT.match(value) else value

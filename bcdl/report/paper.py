"""summary.tex: the page's first table, for a paper."""

from bcdl.report.canvas import printable
from bcdl.report.results import Group, Spread

_COLUMNS = (  # the metric, its heading, and its digits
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


def as_latex(groups: list[Group]) -> str:
    columns = [column for column in _COLUMNS if any(group.spread(column[0]) for group in groups)]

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

"""Each class's or output's figures, the model's beside the file's."""

from typing import NamedTuple

from bcdl.tasks.scores import Metrics

_MOST_ROWS = 100  # a language model has tens of thousands of classes


class Column(NamedTuple):
    measure: str  # the field of `Metrics`
    source: str
    values: dict[str, float]


class Breakdown(NamedTuple):
    names: list[str]  # in the data's order, or else the worst first
    total: int
    columns: list[Column]


def breakdown(model: Metrics | None, file: Metrics | None) -> Breakdown | None:
    columns = [
        Column(measure, source, values)
        for measure in ("recall", "rmse", "r2")
        for source, metrics in (("Model", model), ("File", file))
        if (values := getattr(metrics, measure, None))
    ]
    if not columns:
        return None
    names = list(dict.fromkeys(name for column in columns for name in column.values))
    if len(names) > _MOST_ROWS:  # in the last column, recall or R², lower is worse
        names.sort(key=lambda name: columns[-1].values.get(name, 0))
    return Breakdown(names[:_MOST_ROWS], len(names), columns)

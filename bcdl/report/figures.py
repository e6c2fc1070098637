"""Learning curves, histograms of the pruning score, and calibration."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from bcdl.report.canvas import BLUE, INK, MUTED, ORANGE, panels, printable
from bcdl.runs.store.records import EpochRecord

_CURVES = (
    "validation error (%)",
    "training cross-entropy",
    "KL per example",
    "live units, all layers",
)
_REGRESSION_CURVES = ("validation variance unexplained (%)", "training loss", *_CURVES[2:])
_KEYS_A_LINE = 5
_PRUNED = "#b9c1ca"


class Curve(NamedTuple):
    label: str
    colour: str
    dashes: int  # tells curves of one colour apart
    history: np.ndarray  # (seeds, epochs, quantities)


def history(trainings: Sequence[Sequence[EpochRecord]]) -> np.ndarray:
    """What the learning curves show. It is masked where it is not finite, or a seed had stopped."""
    values = np.full((len(trainings), max(map(len, trainings)), len(_CURVES)), np.nan)
    for rows, epochs in zip(values, trainings, strict=True):
        for row, epoch in zip(rows, epochs, strict=False):
            row[:] = epoch.val_error, epoch.loss, epoch.kl, sum(epoch.units.values())
    return np.ma.masked_invalid(values)


def learning_curves(curves: Sequence[Curve], regression: bool = False) -> Figure:
    """The mean over seeds, in a band from the lowest to the highest."""
    figure, axes = panels(len(_CURVES), 2, (5, 2.6))
    titles = _REGRESSION_CURVES if regression else _CURVES
    for index, (panel, title) in enumerate(zip(axes, titles, strict=True)):
        for _, colour, dashes, values in curves:
            y, x = values[..., index], np.arange(values.shape[1]) + 1
            if title.startswith("validation") or y.any():  # many methods have no KL
                marker = "." if len(x) <= 10 else ""
                panel.plot(x, y.mean(0), linestyle=_dashed(dashes), color=colour, marker=marker)
                panel.fill_between(x, y.min(0), y.max(0), color=colour, alpha=0.15, linewidth=0)
        panel.set(title=title, xlabel="epoch", visible=bool(panel.lines))
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panel.yaxis.set_major_formatter("{x:,.7g}")
    keys = [Line2D([], [], color=curve.colour, linestyle=_dashed(curve.dashes)) for curve in curves]
    labels = [printable(curve.label) for curve in curves]
    figure.set_figheight(figure.get_figheight() + 0.2 * len(curves) / _KEYS_A_LINE)
    figure.legend(keys, labels, loc="outside upper left", ncols=_KEYS_A_LINE, handlelength=3)
    return figure


def _dashed(number: int) -> Any:
    """Solid, dashed, and then with ever more dots between the dashes."""
    return (0, (5, 1.5, *[1, 1.5] * (number - 1))) if number else "-"


def score_histograms(
    scores: Mapping[str, np.ndarray], threshold: float | None, score_name: str = "log alpha"
) -> Figure:
    columns = min(max(len(scores), 2), 4)
    figure, axes = panels(len(scores), columns, (10 / columns, 2.2))
    cut = np.inf if threshold is None else threshold
    for panel, (name, score) in zip(axes, scores.items(), strict=True):
        score = score[~np.isnan(score)]
        span = np.append(score, cut)
        span = span[np.isfinite(span)]
        low, high = (span.min() - 0.5, span.max() + 0.5) if span.size else (-1, 1)
        width = (high - low) / 40
        # One edge lies on the threshold, so that no bar is part kept and part pruned.
        start = low - (low - cut) % width if np.isfinite(cut) else low
        edges = start + width * np.arange(42)
        for part, colour in ((score[score < cut], BLUE), (score[score >= cut], _PRUNED)):
            counts = np.histogram(part.clip(low + width / 2, high - width / 2), edges)[0]
            panel.stairs(counts, edges, fill=True, color=colour)
        if np.isfinite(cut):
            panel.axvline(cut, color=ORANGE, linestyle="--", linewidth=1.2)
        panel.set_title(
            f"{printable(name)}\n{(score < cut).sum():,} of {score.size:,} stay", size=9
        )
        panel.set_xlabel(printable(score_name))
        panel.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        panel.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    return figure


def calibration(bins: Mapping[str, list[dict[str, float]]]) -> Figure:
    """Accuracy against confidence. A dot's area grows with its share of the examples."""
    figure, (panel,) = panels(1, 1, (3.7, 3.3))
    panel.plot([0, 1], [0, 1], color=MUTED, linewidth=0.8, linestyle=":")
    for (name, entries), colour in zip(bins.items(), (BLUE, ORANGE), strict=False):
        used = [(e["confidence"], e["accuracy"], e["count"]) for e in entries if e["count"]]
        confidence, accuracy, count = np.array(used, float).T
        panel.plot(confidence, accuracy, color=colour, linewidth=1, label=name)
        area = 6 + 120 * count / count.sum()
        panel.scatter(confidence, accuracy, area, colour, clip_on=False, alpha=0.8, linewidths=0)
    panel.set(xlabel="confidence", ylabel="accuracy", xlim=(0, 1.03), ylim=(0, 1.03))
    panel.legend(loc="upper left", labelcolor=INK)
    return figure

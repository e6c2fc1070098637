"""The pictures of one run."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from zipfile import BadZipFile

import numpy as np

from bcdl.model import load
from bcdl.report.canvas import Gallery
from bcdl.report.figures import calibration, score_histograms
from bcdl.report.jobs import DAMAGE, Stage, describe
from bcdl.report.matrices import Picture, file_weights, input_map, weight_picture
from bcdl.report.portable import Portable
from bcdl.report.results import Result
from bcdl.runs.store.folders import WORSE
from bcdl.runs.store.records import TrainRecord
from bcdl.runs.terminal import by_part
from bcdl.tasks.scores import Metrics

_MOST_ROWS = 100  # a language model has tens of thousands of classes


@dataclass
class Details:
    """What cannot be drawn stays empty, and `problems` says why."""

    cut: Portable
    breakdown: tuple[list[str], list[list[str]], int]
    threshold: float | None = None
    score_name: str = ""
    histograms: str = ""
    calibration: str = ""
    weights: list[Picture] = field(default_factory=list)
    inputs: Picture | None = None
    problems: list[str] = field(default_factory=list)

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        try:
            yield
        except (*DAMAGE, EOFError, BadZipFile, zlib.error) as error:
            cause = self.cut.text(describe(error))
            self.problems.append(f"{what} cannot be shown. {cause}")


def draw_details(result: Result, gallery: Gallery, title: str) -> Details:
    cut = Portable(str(stage.folder) for stage in result.stages)
    details = Details(cut, breakdown(result.model_metrics, result.file_metrics))
    decisive = result.compress or result.train
    details.threshold = decisive.result.threshold if decisive else None
    weights: dict[str, np.ndarray] = {}
    if result.train:
        with details.attempt("The posterior"):
            means, scores = _posterior(result.train)
            if scores:
                details.score_name = result.train.result.score_name or "pruning score"
                figure = score_histograms(scores, details.threshold, details.score_name)
                details.histograms = gallery.add(f"{title}-scores", figure)
            else:
                details.threshold = None
            limit = np.inf if details.threshold is None else details.threshold
            if not result.compress:
                weights = {
                    n: np.where(scores.get(n, -np.inf) < limit, w, 0) for n, w in means.items()
                }
    with details.attempt("The weights"):
        if result.compress and result.compress.result.macs is not None:  # or it has no graph
            name = WORSE if result.compress.record.status == "worse" else "model.bcdl"
            program = load(result.compress.folder / name).program
            weights = file_weights(program, result.compress.result.layers)
        details.weights = [weight_picture(name, weight) for name, weight in weights.items()]
        if weights and result.train:
            first = next(iter(weights.values()))
            details.inputs = input_map(first, result.train.result.input_shape)
    with details.attempt("Calibration"):
        measured = {"model": result.eval or result.train, "compressed file": result.compress}
        bins = {
            name: s.result.calibration for name, s in measured.items() if s and s.result.calibration
        }
        if bins and result.task != "regression":
            details.calibration = gallery.add(f"{title}-calibration", calibration(bins))
    return details


def breakdown(
    model: Metrics | None, file: Metrics | None
) -> tuple[list[str], list[list[str]], int]:
    """Headings, rows and how many rows there are. Of very many, the worst are kept."""
    headings, rows = by_part({"Model": model, "File": file})
    if len(rows) > _MOST_ROWS and (last := file or model):
        rows.sort(key=lambda row: (last.recall or last.r2 or {}).get(row[0], 0))
    return headings, rows[:_MOST_ROWS], len(rows)


def _posterior(train: Stage[TrainRecord]) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    arrays: dict[str, dict[str, np.ndarray]] = {"mean": {}, "score": {}}
    with (train.folder / "posterior.npz").open("rb") as file, np.load(file) as stored:
        for key in stored:
            layer, _, kind = key.rpartition("/")
            arrays[kind][layer] = stored[key]
    return arrays["mean"], arrays["score"]

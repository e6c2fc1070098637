"""Joining stages into results, and grouping the results that differ only in their seed."""

import json
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import isfinite
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bcdl.report.jobs import Stage, origin
from bcdl.runs.config.schema import LOGGERS, OPTIONAL_GROUPS
from bcdl.runs.store.records import CompressRecord, EvalRecord, Measured, TrainRecord
from bcdl.tasks import Kind
from bcdl.tasks.scores import Metrics

CHOICES = ("model", "net", "data", "experiment")
_TRAINING = ("model", "net", "data", "train", "init", "pixels", *OPTIONAL_GROUPS)
_EVALUATION = ("samples", "file", "unfamiliar")
_NOT_COMPRESSION = {
    *(*_TRAINING, *_EVALUATION, *LOGGERS),
    *("seed", "device", "threads", "run", "out", "overwrite", "resume", "version", "allow_worse"),
}


@dataclass(frozen=True, eq=False)
class Result:
    """One trained model, with at most one evaluation and one compression of it."""

    train: Stage[TrainRecord] | None
    eval: Stage[EvalRecord] | None
    compress: Stage[CompressRecord] | None

    @property
    def stages(self) -> list[Stage[Measured]]:
        return [stage for stage in (self.train, self.eval, self.compress) if stage]

    @property
    def folder(self) -> Path:
        """Of the last job that made the model."""
        return (self.compress or self.stages[0]).folder

    @property
    def seeds(self) -> tuple[Any, ...]:
        """One, unless a later job was given a seed of its own."""
        return tuple(dict.fromkeys(str(stage.record.seed) for stage in self.stages))

    @property
    def started(self) -> list[str]:
        return sorted((stage.started for stage in self.stages), reverse=True)

    @cached_property
    def choices(self) -> dict[str, str]:
        chosen = {key: str(self.stages[0].record.choices.get(key) or "") for key in CHOICES}
        if chosen["model"] == "custom":
            chosen["model"] = self.stages[0].config.get("model.source", "").rpartition(":")[2]
        if self.compress and (experiment := self.compress.record.choices.get("experiment")):
            chosen["experiment"] = str(experiment)
        return chosen

    @cached_property
    def settings(self) -> dict[str, str]:
        """Every key that bears on training and compression."""
        first = self.stages[0]
        keys = first.keys(*_TRAINING)
        if self.compress:
            if (own := self.compress.keys("augment")) != first.keys("augment"):
                keys |= {f"compress.{k}": v for k, v in (own or {"augment": "none"}).items()}
            keys |= self.compress.keys(*self.compress.sections - _NOT_COMPRESSION)
        keys |= {f"{group}.source_hash": v for group, v in first.record.source_hashes.items()}
        return keys | {"data_hash": str(first.record.data_hash)}

    @cached_property
    def remarks(self) -> dict[str, str]:
        """What changes the meaning of a number, and so is shown even if all results share it."""
        asked = self.eval.keys(*_EVALUATION) if self.eval else {}
        remarks, first = {key: v for key, v in asked.items() if v != "0"}, self.stages[0]
        for stage in self.stages[1:]:
            keys = stage.keys("data") | first.keys("data")
            own = {k: v for k in keys if (v := stage.config.get(k, "null")) != first.config.get(k)}
            if not own and stage.record.data_hash != first.record.data_hash:
                own = {"data_hash": str(stage.record.data_hash)}
            remarks |= {f"{stage.kind}.{key}": value for key, value in own.items()}
        if "data.limit" in self.settings:
            remarks["data.limit"] = self.settings["data.limit"]
        return remarks

    @property
    def task(self) -> Kind:
        return self.stages[-1].result.task

    @property
    def worse(self) -> bool:
        """Whether its file is much worse than its model, be that accepted or not."""
        check = self.compress.result.check if self.compress else None
        return bool(check and check.verdict == "worse")

    @property
    def model_metrics(self) -> Metrics | None:
        """On the test set, before compression."""
        measured = [stage.result.test_metrics for stage in (self.eval, self.train) if stage]
        measured += [self.compress.result.dense_test_metrics] if self.compress else []
        return next(filter(None, measured), None)

    @property
    def file_metrics(self) -> Metrics | None:
        return self.compress.result.test_metrics if self.compress else None

    @cached_property
    def metrics(self) -> dict[str, float]:
        """The figures of the tables. One that is unknown or not finite is left out."""
        values: dict[str, float | None] = {}
        for prefix, metrics in (("", self.model_metrics), ("file_", self.file_metrics)):
            if metrics:
                values[f"{prefix}test_error"] = metrics.error
                values[f"{prefix}balanced_error"] = metrics.balanced_error
                values[f"{prefix}mean_r2"] = _mean(list((metrics.r2 or {}).values()))
        if model := self.eval or self.train:
            values.update(test_error=model.result.test_error, val_error=model.result.val_error)
        if self.train:
            values["epoch_seconds"] = _mean(self.train.result.epoch_seconds)
        if self.eval:
            scores = self.eval.result
            values.update(nll=scores.nll, ece=None if self.task == "regression" else scores.ece)
            if novelty := scores.unfamiliar:
                values.update(auroc=novelty.auroc, unfamiliar_entropy=novelty.entropy)
                values.update(test_entropy=novelty.test_entropy)
        if self.compress:
            file = self.compress.result
            values.update(file_test_error=file.test_error, file_val_error=file.val_error)
            values.update(bytes=file.bytes, dense_bytes=file.dense_bytes)
            values.update(macs=file.macs, dense_macs=file.dense_macs)
            values["rate"] = file.dense_bytes / max(1, file.bytes)
            stages = {stage.name: stage for stage in file.stages}
            if "tuned" in stages and (untuned := stages.get("calibrated") or stages.get("coded")):
                values.update(untuned_bytes=untuned.bytes, untuned_test_error=untuned.test_error)
        return {key: v for key, v in values.items() if v is not None and isfinite(v)}


class Spread(NamedTuple):
    mean: float
    deviation: float | None  # the sample standard deviation, which takes two seeds
    seeds: int


@dataclass(frozen=True, eq=False)
class Group:
    """A row of the table. Where a seed was run twice, only the later result counts."""

    number: int
    results: list[Result]
    repeated: list[Result]
    differences: list[str]  # key=value, for what sets it apart from groups like it

    @property
    def choices(self) -> dict[str, str]:
        return self.results[0].choices

    @property
    def task(self) -> Kind:
        return self.results[0].task

    @property
    def name(self) -> str:
        return self.choices["experiment"] or self.choices["model"] or "file"

    @property
    def worse(self) -> int:
        """How many of its seeds are."""
        return sum(result.worse for result in self.results)

    def spread(self, metric: str) -> Spread | None:
        values = [result.metrics[metric] for result in self.results if metric in result.metrics]
        if not values:
            return None
        deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
        return Spread(float(np.mean(values)), deviation, len(values))


def join(stages: list[Stage[Any]]) -> list[Result]:
    by_model: dict[tuple[Path, str], dict[str, list[Stage[Any] | None]]] = defaultdict(dict)
    for stage in stages:
        alone = "" if stage.has_run else stage.kind  # such a job may lodge in a run's folder
        by_model[origin(stage), alone].setdefault(stage.kind, []).append(stage)
    return [
        Result(*combination)
        for kinds in by_model.values()
        for combination in product(*(kinds.get(k, [None]) for k in ("train", "eval", "compress")))
    ]


def group(results: list[Result]) -> list[Group]:
    alike = defaultdict(list)
    for result in sorted(results, key=lambda result: result.started):
        key = json.dumps(
            [result.task, result.choices, result.settings, result.remarks], sort_keys=True
        )
        alike[key].append(result)
    ordered = sorted(alike.values(), key=lambda members: _place(members[0]))
    samples = [members[0] for members in ordered]
    groups = []
    for number, members in enumerate(ordered, 1):
        latest = {result.seeds: result for result in members}
        counted = [latest[seeds] for seeds in sorted(latest, key=lambda s: (len(s[0]), s))]
        repeated = [result for result in members if result not in counted]
        groups.append(Group(number, counted, repeated, _differences(members[0], samples)))
    return groups


def _mean(values: list[float]) -> float | None:
    return sum(values) / len(values) if values else None


def _place(result: Result) -> tuple[str, bool, str]:
    """By data and net, with bare files last. Ties stay in the order in which they ran."""
    return result.choices["data"], not result.choices["net"], result.choices["net"]


def _differences(result: Result, everyone: list[Result]) -> list[str]:
    shown = {}
    for key, value in result.settings.items():
        section = "data" if key == "data_hash" else key.split(".")[0]
        # What a choice of model, net, data or experiment brings with it goes without saying.
        peers = [
            other
            for other in everyone
            if all(other.choices.get(c) == result.choices.get(c) for c in (section, "experiment"))
            and (section in other.stages[0].sections if section in _TRAINING else other.compress)
        ]
        if key == "data_hash":
            data = result.stages[0].keys("data")
            peers = [other for other in peers if other.stages[0].keys("data") == data]
        if any(peer.settings.get(key) != value for peer in peers):
            shown[key] = value
    return [f"{key}={value}" for key, value in (shown | result.remarks).items()]

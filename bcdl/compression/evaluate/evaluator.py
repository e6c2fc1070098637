"""How a network compares with its model on validation data, and how much of the tolerance that
takes."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf, isfinite, isnan
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from bcdl.capture.calls import as_array, unpadded
from bcdl.compression.data import Data
from bcdl.compression.evaluate.criterion import Criterion, Scoring, check_targets
from bcdl.compression.evaluate.reference import Reference
from bcdl.compression.evaluate.scarce import extra_examples
from bcdl.compression.evaluate.tolerance import DRIFT, tolerance_for
from bcdl.compression.network.base import Network
from bcdl.errors import BcdlError, require
from bcdl.progress import progress
from bcdl.tasks.check import Check
from bcdl.tasks.comparison import Comparison, Tally
from bcdl.tasks.scores import score
from bcdl.tasks.task import Task


class Evaluation(NamedTuple):
    comparison: Comparison
    loss: float  # in nats, where it is known
    metric: float  # the user's own, if there is one


class Evaluator:
    def __init__(
        self,
        model: nn.Module,
        task: Task,
        known: bool,
        scoring: Scoring,
        data: Data,
        max_error_increase: float | None,
    ) -> None:
        require(
            scoring.metric != "balanced_error" or task.kind != "regression",
            "metric=balanced_error averages over classes, and this task has none. Leave it out.",
        )
        self.scoring, self.data, self.val = scoring, data, Reference(model, data.val)
        criterion = self.criterion = Criterion.of(task, known, scoring, self.val, data.train)
        self.task = criterion.task
        if criterion.labelled and (labels := data.train.labels) is not None:
            outputs = self.val(data.val.in_order()[0][:1])[0]
            if outputs.shape[1:] == labels.shape[1:] or labels.dim() <= 2:
                check_targets(task, outputs.expand(len(labels), *outputs.shape[1:]), labels)
        extra = data.train is not data.val and extra_examples(data.train, self.val, criterion)
        self.extra = Reference(model, extra) if extra else None
        self._known: WeakKeyDictionary[Network, Evaluation] = WeakKeyDictionary()
        self.baseline = self._evaluate(None)
        require(
            isfinite(self.baseline.metric),
            f"metric gives {self.baseline.metric} for the model itself, so it cannot choose.",
        )
        self.measure, self.tolerance = tolerance_for(
            criterion, *self.baseline, len(data.val), max_error_increase
        )

    def rises(self, network: Network) -> dict[str, float]:
        """Of every measure, from the model to this network."""
        comparison, loss, metric = self._evaluation(network)
        own = {"loss": loss - self.baseline.loss, "metric": round(metric - self.baseline.metric, 9)}
        return comparison.rises | own

    def used(self, network: Network) -> float:
        """The share of the tolerance."""
        return inf if network.is_constant else self.tolerance.used(self.rises(network))

    def increase(self, network: Network) -> float:
        """Of the measure that leads: in percentage points, unless it is the user's own."""
        rise = self.rises(network)[self.measure]
        return inf if isnan(rise) else rise

    def in_words(self, network: Network) -> str:
        if self.measure == "metric":
            return f"{self.increase(network):z.3g} to the metric"
        return f"{self.increase(network):z.2f} points of {self.measure.replace('_', ' ')}"

    def rank(self, network: Network) -> tuple[float, ...]:
        """Lower is more accurate."""
        rises = self.rises(network)
        smooth = rises["loss" if self.scoring.knows_loss else "divergence"]
        return self.tolerance.is_worse(rises), self.increase(network), smooth

    def check(self, network: Network) -> Check:
        comparison, _, metric = self._evaluation(network)
        worse = self.tolerance.is_worse(self.rises(network))
        check = Check.of(comparison, len(self.data.val), worse, self.data.val_is)
        if callable(self.scoring.metric):
            check = replace(check, measure="metric", metrics=(self.baseline.metric, metric))
        if check.labelled and check.verdict != "unchecked" and self._is_at_chance():
            # The labels then say nothing, and a file that was to follow the model still must.
            strays = not self.scoring.knows_loss and DRIFT.is_worse(comparison.rises)
            return replace(check, verdict="worse" if strays else "chance")
        return check

    def _is_at_chance(self) -> bool:
        first = self.criterion.outputs[0]
        rows = (
            (as_array(first.rows(outputs[0])), first.target_rows(y, outputs[0]).cpu().numpy())
            for outputs, _, y in self._batches(self.val, None)
        )
        return score(self.task, rows).at_chance

    def _evaluation(self, network: Network) -> Evaluation:
        if network not in self._known:
            self._known[network] = self._evaluate(network)
        return self._known[network]

    @torch.no_grad()
    def _evaluate(self, network: Network | None) -> Evaluation:
        """Without a network, the model's own."""
        criterion, tally = self.criterion, Tally(self.criterion.outputs)
        losses: list[Tensor] = []
        pairs: list[tuple[Tensor, Tensor]] = []

        def observe(theirs: Tensor, ours: Tensor, targets: Tensor | None) -> None:
            if self.scoring.knows_loss and targets is not None:
                losses.append(len(targets) * criterion.fit(ours, targets))
            if callable(self.scoring.metric):
                answers = criterion.losses[0].answers(theirs) if targets is None else targets
                pairs.append((ours, answers))

        def tallied(reference: Reference, observe: Any = None) -> Comparison:
            with progress(None, "Evaluating", len(reference.examples.in_order()), "batch") as bar:
                for theirs, ours, y in self._batches(reference, network, observe):
                    targets = y.cpu().numpy() if criterion.labelled and y is not None else None
                    tally.add(list(map(as_array, theirs)), list(map(as_array, ours)), targets)
                    bar.update()
            return tally.comparison()

        comparison = tallied(self.val, observe)
        if self.extra:  # which can show that something is lost, but never that it is kept
            pooled = tallied(self.extra)
            divergence = max(comparison.divergence, pooled.divergence)
            comparison = replace(comparison, parts=pooled.parts, divergence=divergence)
        loss = float(torch.stack(losses).sum()) / len(self.data.val) if losses else 0.0
        return Evaluation(comparison, loss, _own_metric(self.scoring.metric, pairs) if pairs else 0)

    def _batches(
        self, reference: Reference, network: Network | None, observe: Any = None
    ) -> Iterator[tuple[list[Tensor], list[Tensor], Any]]:
        """The model's outputs, the network's and the targets, without padding. `observe` sees the
        first output whole."""
        examples = network.view(reference.examples) if network else reference.examples
        runner = network.runner(examples.device) if network else None
        for positions in examples.in_order():
            (inputs, targets), theirs = examples.batch(positions), reference(positions)
            ours = runner(inputs) if runner else theirs
            if observe and ours[0].shape == theirs[0].shape:
                observe(theirs[0], ours[0], targets)
            if targets is None and self.criterion.labelled:
                targets = self.criterion.losses[0].answers(theirs[0])
            by_token = self.task.last_axis
            if self.criterion.labelled:
                (targets,) = unpadded([targets], inputs, by_token)
            yield unpadded(theirs, inputs, by_token), unpadded(ours, inputs, by_token), targets


def _own_metric(metric: Any, pairs: list[tuple[Tensor, Tensor]]) -> float:
    """On all examples at once, or where their shapes differ, averaged over the batches."""
    if len({(outputs.shape[1:], targets.shape[1:]) for outputs, targets in pairs}) == 1:
        pairs = [(torch.cat([pair[0] for pair in pairs]), torch.cat([pair[1] for pair in pairs]))]
    values = [metric(*pair) for pair in pairs]
    try:
        return float(np.average([*map(float, values)], weights=[len(pair[0]) for pair in pairs]))
    except (TypeError, ValueError, RuntimeError) as error:
        raise BcdlError(f"metric must return one number, not {values[0]!r}.") from error

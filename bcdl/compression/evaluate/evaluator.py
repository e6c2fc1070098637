"""How a network compares with its model on validation data, and how much of the tolerance that
takes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import inf, isfinite, isnan
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from bcdl.capture.calls import Inputs, as_array, tensors_in, unpadded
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

_CLEARLY = 0.25  # of a metric's value, which chance does not explain


class Evaluation(NamedTuple):
    comparison: Comparison
    loss: float  # in nats, where it is known
    metric: float  # the user's own, if there is one


class _Batch(NamedTuple):
    inputs: Inputs
    targets: Tensor | None
    theirs: list[Tensor]  # the model's outputs
    ours: list[Tensor]
    by_token: bool

    def unpadded(self) -> "_Batch":
        theirs, ours = (unpadded(x, self.inputs, self.by_token) for x in (self.theirs, self.ours))
        y = self.targets
        y = None if y is None else unpadded([y], self.inputs, self.by_token)[0]
        return self._replace(targets=y, theirs=theirs, ours=ours)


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
            scoring.metric != "balanced_error" or not task.has_quantities,
            "metric=balanced_error averages over classes, and this task has none. Leave it out.",
        )
        require(
            task.kind != "embedding" or not data.val.labelled,
            "task=embedding compares the file with the model, and has no use for targets. Give "
            "inputs alone, as calibration.",
        )
        self.scoring, self.data, self.val = scoring, data, Reference(model, data.val)
        criterion = self.criterion = Criterion.of(task, known, scoring, self.val, data.train)
        self.task = replace(criterion.task, kind=task.kind)
        if criterion.labelled and (labels := data.train.labels) is not None:
            outputs = self.val(data.val.in_order()[0][:1])[0]
            if outputs.shape[1:] == labels.shape[1:] or labels.dim() <= 2:
                check_targets(task, outputs.expand(len(labels), *outputs.shape[1:]), labels)
        extra = data.train is not data.val and extra_examples(data.train, self.val, criterion)
        self.extra = Reference(model, extra) if extra else None
        self._known: WeakKeyDictionary[Network, Evaluation] = WeakKeyDictionary()
        self.shipped: WeakSet[Network] = WeakSet()  # these run in ONNX Runtime, and not in torch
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

    def used(self, network: Network, base: Network | None = None) -> float:
        """The share of the tolerance. Beyond a `base`, it still must not tip the verdict."""
        if network.is_constant:
            return inf
        rises = self.rises(network)
        if base:
            before = self.rises(base)
            if self.tolerance.is_worse(rises) > self.tolerance.is_worse(before):
                return inf
            rises = {name: rise - before[name] for name, rise in rises.items()}
        return self.tolerance.used(rises)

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
        worse = self.tolerance.is_worse(self.rises(network))
        return worse, self.increase(network), self.smooth(network)

    def smooth(self, network: Network) -> float:
        """The rise in what fine-tuning lowers."""
        return self.rises(network)["loss" if self.scoring.knows_loss else "divergence"]

    def check(self, network: Network) -> Check:
        comparison, _, metric = self._evaluation(network)
        worse = self.tolerance.is_worse(self.rises(network))
        generates = getattr(self.val.model, "can_generate", bool)() and self.task.last_axis
        check = Check.of(comparison, len(self.data.val), worse, self.data.val_is, generates)
        if callable(self.scoring.metric):
            check = replace(check, measure="metric", metrics=(self.baseline.metric, metric))
        if check.labelled and check.verdict != "unchecked" and self._is_at_chance():
            # The labels then say nothing, and a file that was to follow the model still must.
            strays = not self.scoring.knows_loss and DRIFT.is_worse(comparison.rises)
            return replace(check, verdict="worse" if strays else "chance")
        return check

    def _is_at_chance(self) -> bool:
        first = self.criterion.outputs[0]
        real = (batch.unpadded() for batch in self._batches(self.val, None))
        pairs = ((b.theirs[0], b.targets) for b in real if b.targets is not None)
        rows = ((first.rows(x), first.target_rows(y, x)) for x, y in pairs)
        return score(self.task, ((as_array(x), y.cpu().numpy()) for x, y in rows)).at_chance

    def _evaluation(self, network: Network) -> Evaluation:
        if network not in self._known:
            self._known[network] = self._evaluate(network)
        return self._known[network]

    @torch.no_grad()
    def _evaluate(self, network: Network | None) -> Evaluation:
        """Without a network, the model's own."""
        tally, metric, losses, pairs = Tally(self.criterion.outputs), self.scoring.metric, [], []
        with progress(None, "Evaluating", len(self.data.val), "example") as bar:
            for batch in self._batches(self.val, network):
                self._add(tally, batch)
                ours, targets = batch.ours[0], batch.targets
                if self.scoring.knows_loss and targets is not None:
                    losses.append(len(targets) * self.criterion.fit(ours, targets))
                if callable(metric):
                    pairs.append((ours, self._answers(batch)))
                bar.update(len(next(tensors_in(batch.inputs))))
        comparison = tally.comparison()
        if self.extra:  # which can show that something is lost, but never that it is kept
            for batch in self._batches(self.extra, network):
                self._add(tally, batch)
            pooled = tally.comparison()
            divergence = max(comparison.divergence, pooled.divergence)
            comparison = replace(comparison, parts=pooled.parts, divergence=divergence)
        if pairs and network is None and not (self.criterion.labelled and self._is_at_chance()):
            _require_lower_is_better(metric, pairs)
        loss = float(torch.stack(losses).sum()) / len(self.data.val) if losses else 0.0
        return Evaluation(comparison, loss, _own_metric(metric, pairs) if pairs else 0.0)

    def _batches(self, reference: Reference, network: Network | None) -> Iterator[_Batch]:
        examples = network.view(reference.examples) if network else reference.examples
        runner = self._runner(network, examples.device) if network else None
        for positions in examples.in_order():
            (inputs, targets), theirs = examples.batch(positions), reference(positions)
            ours = runner(inputs) if runner else theirs
            yield _Batch(inputs, targets, theirs, ours, self.task.last_axis)

    def _runner(self, network: Network, device: torch.device) -> Callable[[Inputs], list[Tensor]]:
        if network not in self.shipped:
            return network.lean_runner(device)
        from bcdl.compression.onnx_graph import in_runtime  # onnx is an extra

        return in_runtime(network)

    def _add(self, tally: Tally, batch: _Batch) -> None:
        targets = self._answers(batch) if self.criterion.labelled else None
        _, targets, theirs, ours, _ = batch._replace(targets=targets).unpadded()
        arrays = [as_array(x) for x in theirs], [as_array(x) for x in ours]
        tally.add(*arrays, None if targets is None else targets.cpu().numpy())

    def _answers(self, batch: _Batch) -> Tensor:
        """The targets, or else the model's own."""
        if batch.targets is not None:
            return batch.targets
        return self.criterion.losses[0].answers(batch.theirs[0])


def _require_lower_is_better(metric: Any, pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Every choice would else go to the worse file."""
    mixed = [(outputs.roll(len(outputs) // 2, 0), targets) for outputs, targets in pairs]
    own, by_chance = _own_metric(metric, pairs), _own_metric(metric, mixed)
    require(
        not by_chance < own - _CLEARLY * abs(own),
        f"metric must be lower for a better model. It gives {own:.3g} for this one, and "
        f"{by_chance:.3g} with its outputs shuffled. Return an error, such as 1 - accuracy.",
    )


def _own_metric(metric: Any, pairs: list[tuple[Tensor, Tensor]]) -> float:
    """On all examples at once, or where their shapes differ, averaged over the batches."""
    if len({(outputs.shape[1:], targets.shape[1:]) for outputs, targets in pairs}) == 1:
        pairs = [(torch.cat([pair[0] for pair in pairs]), torch.cat([pair[1] for pair in pairs]))]
    values = [metric(*pair) for pair in pairs]
    try:
        return float(np.average([*map(float, values)], weights=[len(pair[0]) for pair in pairs]))
    except (TypeError, ValueError, RuntimeError) as error:
        raise BcdlError(f"metric must return one number, not {values[0]!r}.") from error

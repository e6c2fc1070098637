"""Rate-aware fine-tuning: trains the quantised weights against loss plus coded size.

It runs in rounds. Each shrinks the program, trains what is left, and writes the result back into
the original shapes. Those weights and the price are all the state there is, so a checkpoint is
small, and rounds get cheaper as units die.
"""

from dataclasses import dataclass, replace
from math import cos, pi
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from bcdl.capture.module import ProgramModule
from bcdl.compression import budget
from bcdl.compression.judge import Judge
from bcdl.compression.quantize import rounded
from bcdl.compression.settings import Tuning
from bcdl.compression.soft import SoftLayer
from bcdl.data.examples import Examples
from bcdl.errors import require
from bcdl.graph.ops import Origin
from bcdl.graph.program import Node, Program
from bcdl.graph.shrink import shrink
from bcdl.graph.weights import FloatWeights, Weights
from bcdl.methods.dropout import keep_mask
from bcdl.training import checkpoint as checkpoints
from bcdl.training.stepper import Stepper, adam, shuffled

_SOFT_SHARE = 0.7  # of the run; the rest trains on rounded weights
_TRAVEL, _RATES = 100, (0.03, 0.3)  # the usual rate is _TRAVEL / updates, within these
_WIDTH_RATE = 0.1  # that of the steps' logs, against the usual rate
_DEAD_BELOW = 0.15  # a row or column with no larger |q| has settled at zero
_BUDGET_ROUNDS = 32  # a budget needs this many corrections of the price, however short the run
_FEWEST_UPDATES = 4  # in a round, as Adam starts anew in each
_TRIM_FROM = 0.8  # of the run; what is cut by then can still be made up for


@dataclass(frozen=True)
class Tuner:
    start: Program  # values in units of their steps, not yet rounded
    options: Tuning
    train: Examples
    judge: Judge
    teacher: Tensor | None  # outputs for `train`
    limit: int  # the largest integer allowed
    seed: int
    learns_steps: bool

    @property
    def per_epoch(self) -> int:
        return -(-len(self.train) // self.options.batch_size)

    def run(self, price: float, max_bytes: int | None, checkpoint: Path | None) -> Program:
        """The tuned and rounded program. With `max_bytes`, the price follows the size."""
        epochs, program = self.options.epochs, _renumbered(self.start)
        most_parts = max(1, self.per_epoch // _FEWEST_UPDATES)
        parts = min(most_parts, -(-_BUDGET_ROUNDS // epochs)) if max_bytes else 1
        rounds = epochs * parts
        # A search runs several times, and finds each run again by its first price.
        runs = self._stored_runs(checkpoint)
        state = runs.setdefault(price, {"round": 0, "price": price, "sizes": []})
        if state["round"]:
            program = program.with_weights(_unpacked(state["weights"]))

        remaining = range(state["round"], rounds)
        bar = tqdm(
            remaining, "fine-tuning", rounds, initial=state["round"], unit="round", disable=None
        )
        for number in bar:
            order = shuffled(len(self.train), self.train.device, self.seed, number // parts, 1)
            batches = order.split(self.options.batch_size)[number % parts :: parts]
            program = self._round(program, batches, number / rounds, 1 / rounds, state["price"])
            state["round"] = number + 1
            if max_bytes:
                state["sizes"].append(budget.coded_size(program, self.limit))
                state["price"] *= budget.correction(state["sizes"], max_bytes, rounds)
                if state["round"] >= _TRIM_FROM * rounds:
                    program = budget.trimmed(program, max_bytes, self.limit)
                bar.set_postfix_str(f"{state['sizes'][-1]:,} bytes")
            if checkpoint:
                state["weights"] = _packed(program)
                checkpoints.save(checkpoint, {"runs": runs, "start": _outline(self.start)})
        tuned = self.start.with_weights({i: op.weights for i, op in program.layers.items()})
        return rounded(tuned, limit=self.limit)

    def _stored_runs(self, checkpoint: Path | None) -> dict[float, Any]:
        """Nothing, if they began from another net: its run may have been trained again."""
        if not (checkpoint and checkpoint.exists()):
            return {}
        stored, outline = checkpoints.load(checkpoint), _outline(self.start)
        same = len(stored["start"]) == len(outline) and np.allclose(stored["start"], outline)
        return stored["runs"] if same else {}

    def _round(
        self,
        program: Program,
        batches: tuple[Tensor, ...],
        begin: float,
        length: float,
        price: float,
    ) -> Program:
        small = shrink(
            program.with_weights({i: _settled(op.weights) for i, op in program.layers.items()})
        )
        hard = begin + length / 2 >= _SOFT_SHARE or begin + 1.5 * length > 1
        layers = {
            index: SoftLayer(op, hard, price / len(self.train), self.limit)
            for index, op in small.layers.items()
        }
        module = ProgramModule(small, layers).to(self.train.device)
        options, train = self.options, self.train.as_stored()

        def objective(x: Tensor, y: Tensor, *taught: Tensor) -> Tensor:
            if options.dropout:
                x = x * keep_mask(x, options.dropout).div_(1 - options.dropout)
            predicted = module(x)
            loss = self.judge.nats(predicted, y)
            if taught:
                loss = loss.lerp(self._imitation(predicted, *taught), options.distill)
            if options.mac_weight:
                macs = sum(small.positions(i) * layer.soft_size() for i, layer in layers.items())
                loss = loss + options.mac_weight * macs / self.start.macs
            return loss[None]

        usual = float(np.clip(_TRAVEL / (options.epochs * self.per_epoch), *_RATES))
        weights = [parameter for s in layers.values() for parameter in (s.q, s.bias)]
        widths = [layer.log_width for layer in layers.values()]
        groups = [
            {"params": weights, "peak": options.lr or usual},
            {"params": widths, "peak": _WIDTH_RATE * usual * self.learns_steps},
        ]
        step = Stepper(objective, adam(groups, train.device), options.cuda_graphs)
        for number, batch in enumerate(batches):
            progress = begin + length * (number + 0.5) / len(batches)
            taught = [] if self.teacher is None else [self.teacher[batch]]
            step((1 + cos(pi * progress)) / 2, *train.batch(batch), *taught)
        require(not step.failed, "The loss of fine-tuning is not finite. Lower tune.lr.")
        return _widened(program, small.with_weights({i: s.weights() for i, s in layers.items()}))

    def _imitation(self, predicted: Tensor, taught: Tensor) -> Tensor:
        if not self.judge.classifies:
            return self.judge.nats(predicted, taught)
        heat = self.options.temperature
        ours, theirs = (self.judge.logits(outputs) / heat for outputs in (predicted, taught))
        return heat**2 * F.cross_entropy(ours, theirs.softmax(1))


def _outline(program: Program) -> list[float]:
    """Numbers that tell nets apart, and that another device's round-off leaves close."""
    weights = [layer.weights.real for layer in program.layers.values()]
    return [float(number) for w in weights for number in (*w.shape, np.abs(w).sum(dtype=float))]


def _settled(weights: Weights) -> Weights:
    values = weights.values.copy()
    sizes = np.abs(values).reshape(*values.shape[:2], -1).max(2)
    values[np.minimum.outer(sizes.max(1), sizes.max(0)) <= _DEAD_BELOW] = 0
    return replace(weights, values=values)


def _renumbered(program: Program) -> Program:
    """Each layer becomes its own origin, named by its node."""
    nodes = list(program.nodes)
    for index, layer in program.layers.items():
        origin = Origin(str(index), *map(np.arange, layer.weights.values.shape[:2]))
        nodes[index] = Node(replace(layer, origin=origin), nodes[index].inputs)
    return replace(program, nodes=tuple(nodes))


def _widened(program: Program, small: Program) -> Program:
    """The function of `small`, in the shapes of the program that it was shrunk from."""
    weights = {}
    for layer in small.layers.values():
        assert layer.origin
        (name, rows, columns), new = layer.origin, layer.weights
        old = program.layers[int(name)].weights
        values, bias, step = np.zeros_like(old.values), np.zeros_like(old.bias), old.step.copy()
        values[np.ix_(rows, columns)], bias[rows] = new.values, new.bias
        step[rows if len(step) > 1 else 0] = new.step if len(step) > 1 else new.step[0]
        weights[int(name)] = FloatWeights(values, step, bias, new.bias_step)
    return program.with_weights(weights)


def _packed(program: Program) -> dict[int, Any]:
    return {
        index: (*map(torch.tensor, (w.values, w.step, w.bias)), w.bias_step)
        for index, w in ((index, op.weights) for index, op in program.layers.items())
    }


def _unpacked(packed: dict[int, Any]) -> dict[int, Weights]:
    return {
        index: FloatWeights(values.numpy(), step.numpy(), bias.numpy(), bias_step)
        for index, (values, step, bias, bias_step) in packed.items()
    }

"""Measures, once, what each weight tensor does to the outputs.

If a layer reads x, and the divergence's probe has the gradient g at its output, then a change Δ of
its weights costs about ½ tr(R Δ C Δᵀ), where R = Σ|x|² ggᵀ goes by rows, and C ∝ Σ xxᵀ by columns
(Martens and Grosse 2015). A lookup is the same with the roles swapped: its row is the token, and
g runs along the columns. The uses of a tied tensor add up.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bcdl.capture.calls import Inputs
from bcdl.compression.calibrate.probes import Probes
from bcdl.compression.calibrate.spill import saving_to
from bcdl.compression.calibrate.uses import Function, Recogniser, Use, held
from bcdl.compression.network.base import Key, Runner
from bcdl.compression.quantize.curvature import TINY, Curvature, Sketch, typical
from bcdl.compression.quantize.layer import widest
from bcdl.errors import BcdlError
from bcdl.progress import progress
from bcdl.scratch import Scratch
from bcdl.torch_internals import Intercept

_LEAST_PROBES, _LEAST_PROBED_ROWS, _MOST_REPEATS = 4, 256, 16
_SKETCHED_POSITIONS = 1024  # of each batch
_COUNT_BITS = 4  # that are significant in a number of positions
_RANK = 256  # the directions that are kept of R and C; the rest is taken as diagonal
# A position counts by these powers of its gradient's square, in C and in R. With the square itself,
# the few examples that the model is unsure of would decide everything.
_EMPHASIS, _TEMPER = 0.25, 0.5
# A few inputs are not the whole truth. Each of these guards against one way to overfit them:
_UNSHARED = 0.1  # of a row's curvature is added as its own, which no other row can make up for
_IDLE = 0.02  # of the typical row's curvature goes to every row, active or not
_UNSEEN = 0.05  # of a rare token's curvature is the least that an unseen token gets
# Other texts favour other words. So each row of a head that scores a vocabulary also gets a
# multiple of the mean curvature of the rarer ones, which are this share of all.
_OTHER_TOPICS, _RARER = 2, 0.9
_MANY_WORDS = 8192  # a head for more is not refitted, which would take every batch's logits at once
# Steps, as shares of a row's root mean square, where the gradients tell too little: for what other
# inputs may need far more than these did, and for a layer that only decides, as a router does.
_UNREACHED_STEP, _DECIDING_STEP = 1 / 8, 1 / 64  # about 5 and 8 bits a weight
_SMALL_TABLE = 0.05  # of all weights
_RIDGE = 1.0  # times columns / positions is the share of C's typical diagonal that is added to it
_SKETCH_RIDGE = 0.05  # that share, where C is known only from its sketch


@dataclass(frozen=True)
class Effect:
    """`rows` is R, or zero for a tensor that the outputs do not depend on. `columns` is C with a
    trace of 1, or None if the tensor's inputs could not be seen. A layer that is called once
    in a pass can be refitted: `emphasis` then says, by batch, how much each position counts."""

    rows: Curvature
    columns: Curvature | None
    emphasis: dict[int, Tensor]
    doubt: float  # the ridge that C needs, as a share of its typical diagonal
    bias: float  # the mean curvature along one bias
    coarsest: Tensor  # each row's step at any price, as a share of its root mean square
    reached: bool


def sample(shares: Tensor, least: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Some positions and their new shares, which are at least `least`. Sums keep their means."""
    draws = torch.rand(len(shares), generator=generator).to(shares.device)
    (chosen,) = torch.nonzero(shares > draws * least, as_tuple=True)
    # oneDNN compiles and keeps a kernel for each count. So that there are few, some come again.
    again = -len(chosen) % (1 << max(len(chosen).bit_length() - _COUNT_BITS, 0))
    return torch.cat([chosen, chosen[:again]]), F.pad(shares[chosen].maximum(least), (0, again))


def most_positions(columns: int) -> int:
    """More than this would add time, and hardly any accuracy."""
    return max(1 << 15, 16 * columns)


def doubt(shares: Tensor, columns: int) -> float:
    """The ridge for a C that is summed from positions with these shares."""
    positions = float(shares.sum() ** 2 / shares.square().sum())
    return _RIDGE * columns / min(positions, most_positions(columns))


class _Tally:
    """One tensor's sums."""

    def __init__(
        self, weight: Tensor, is_table: bool, generator: torch.Generator, scratch: Scratch | None
    ) -> None:
        count, self.width, device = len(weight), prod(weight.shape[1:]), weight.device
        self.generator = generator
        self.rows = Sketch(count, 0 if is_table else _RANK, device, scratch)
        self.columns = Sketch(self.width, _RANK, device, scratch)
        self.looked_up, self.visits, self.unseen = torch.zeros(3, count, device=device)
        self.bias = torch.zeros((), device=device)
        self.total, self.tempered = torch.zeros(2, device=device)  # R's trace, and the sketch's
        self.strengths: dict[int, Tensor] = {}
        self.calls, self.refittable, self.groups = 0, not is_table, 1
        self.called = False

    def add(self, batch: int, use: Use, gradient: Tensor) -> None:
        gradient = use.by_position(gradient)
        strength = torch.linalg.vector_norm(gradient, dim=1).square()
        self.calls += 1
        self.refittable &= self.calls == 1 and not use.is_lookup
        if not strength.any():
            return
        tempered = strength**_TEMPER
        chosen, share = sample(tempered, tempered.sum() / _SKETCHED_POSITIONS, self.generator)
        gradient = gradient.index_select(0, chosen).mul_((share / strength[chosen]).sqrt()[:, None])
        if use.is_lookup:
            tokens = use.arguments["input"].flatten()
            self.looked_up.index_add_(0, tokens, strength)
            self.visits.index_add_(0, tokens, (strength > 0).float())
            self.columns.add(gradient * (strength.sum() / tempered.sum()).sqrt())
            return
        if self.refittable:
            self.strengths[batch] = self.strengths.get(batch, 0) + strength
        emphasis = strength**_EMPHASIS
        chosen, share = sample(emphasis, emphasis.sum() / _SKETCHED_POSITIONS, self.generator)
        x, self.groups = use.inputs(chosen) * (share / share.sum()).sqrt()[:, None], use.groups
        power = x.square().sum((1, 2)).repeat_interleave(gradient.shape[1] // use.groups)
        self.rows.add(gradient.mul_(power.sqrt()))
        self.columns.add(x.flatten(0, 1) * strength.sum().sqrt())
        self.total += power.mean() * strength.sum()
        self.tempered += power.mean() * tempered.sum()

    def effect(self, probed: int, vocabulary: int, weights: int) -> Effect:
        """`vocabulary` is the number of words that the model scores, and `weights` its size."""
        rows = self.rows.curvature().scaled(self.total / self.tempered.clamp(min=TINY))
        if self.groups > 1:  # rows of different groups cannot make up for one another
            rows = Curvature.of_diagonal(rows.diagonal)
        if len(self.unseen) == vocabulary:
            rarer = rows.diagonal.sort().values[: int(_RARER * len(self.unseen))]
            rows = rows.plus(_OTHER_TOPICS * rarer.mean())
        rows = rows.plus(self.unseen + self._tokens()).scaled(1 / probed)
        rows = rows.plus(_UNSHARED * rows.factor.square().sum(1) + _IDLE * typical(rows.diagonal))
        trace, bias = float(self.columns.diagonal.sum()), float(self.bias) / probed
        coarsest = torch.where(self._unreached(weights), _UNREACHED_STEP, torch.inf)
        if not (moves := bool(rows.diagonal.any())):
            coarsest[:] = _DECIDING_STEP if self.called else _UNREACHED_STEP
        effect = Effect(
            rows.stowed(self.rows.scratch),
            None,
            {},
            0,
            bias,
            coarsest,
            reached=moves or self.called,
        )
        if not trace or self.unseen.any():
            return effect
        columns = self.columns.curvature().scaled(1 / trace)
        effect = replace(effect, columns=columns.stowed(self.columns.scratch))
        scores_words = len(self.unseen) == vocabulary > _MANY_WORDS
        if not self.refittable or self.width > widest(weights) or scores_words:
            return replace(effect, doubt=_SKETCH_RIDGE)
        emphasis = {batch: strength**_EMPHASIS for batch, strength in self.strengths.items()}
        ridge = doubt(torch.cat(list(emphasis.values())), self.width)
        return replace(effect, emphasis=emphasis, doubt=ridge)

    def _unreached(self, weights: int) -> Tensor:
        """Of a table, the rows past the last that was read, as a longer text's positions are. A
        small table is cheap to keep whole."""
        read = self.visits > 0
        past = read.flip(0).cumsum(0).flip(0) == 0
        return read.any() & (past | (len(read) * self.width <= _SMALL_TABLE * weights))

    def _tokens(self) -> Tensor:
        """The strength of each row of a table, with the unseen ones provided for. Those together
        are about as likely as the rarest seen ones together (Good 1953)."""
        seen = self.visits > 0
        if not seen.any():
            return self.looked_up
        counts = self.visits / self.visits[seen].min()
        rare = self.looked_up[counts == 1]
        share = min(1, max(_UNSEEN, len(rare) / max(1, int((~seen).sum()))))
        smoothed = (counts * self.looked_up + rare.mean()) / (counts + 1)
        return smoothed.where(seen, share * rare.mean())


def _tapped(
    recognise: Recogniser, tallies: dict[Key, _Tally], batch: int, anchors: list[Tensor]
) -> Intercept:
    """Sends the gradient at each recognised use to its tally, instead of on to the weight. What
    still reaches the weight then comes from uses that were not recognised."""

    def call(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if use := recognise(function, args, kwargs):
            tallies[use.key].called = True
        if use is None or not torch.is_grad_enabled():
            return function(*args, **kwargs)
        weight = use.arguments["weight"]
        output = function(
            *(x.detach() if x is weight else x for x in args),
            **{name: x.detach() if x is weight else x for name, x in kwargs.items()},
        )
        # A hook on the output itself would be lost if the model changed that in place.
        anchors.append(output.new_zeros(()).requires_grad_())
        tap = anchors[-1].expand_as(output)
        tap.register_hook(partial(tallies[use.key].add, batch, use))
        return output + tap

    return Intercept(call)


def measure(
    runner: Runner,
    tables: set[Key],
    batches: Sequence[Inputs],
    probes: Probes,
    seed: int,
) -> dict[Key, Effect]:
    """One pass forwards and backwards. A few inputs are probed several times."""
    recognise, generator = Recogniser(runner), torch.Generator().manual_seed(seed)
    tallies = {
        key: _Tally(held(runner, key)[0], key in tables, generator, runner.scratch)
        for key in runner.slots
    }
    weights = {key: getattr(*slot.weight[0]) for key, slot in runner.slots.items()}
    biases = {key: getattr(*slot.bias[0]) for key, slot in runner.slots.items() if slot.bias}
    leaves = [*weights.values(), *biases.values()]

    def probe(batch: int) -> int:
        for tally in tallies.values():
            tally.calls = 0
        anchors: list[Tensor] = []
        with torch.enable_grad():
            with _tapped(recognise, tallies, batch, anchors), saving_to(runner.scratch):
                outputs = runner(batches[batch])
            rows = probes.rows(outputs, batches[batch])
            count, drawn = len(rows[0]), probes.draw(rows, generator)
        del outputs, rows
        if not drawn.requires_grad:
            return count
        try:
            found = torch.autograd.grad(drawn, [*leaves, *anchors], allow_unused=True)
        except RuntimeError as error:
            raise BcdlError(
                f"Calibration needs the model's gradients, and torch says: {error} Mend that in "
                "the model, or compress it without data."
            ) from error
        for key, gradient in zip(weights, found, strict=False):
            if gradient is not None:
                slot = runner.slots[key]
                gradient = gradient.transpose(0, int(slot.transposed)).flatten(1)
                gradient = gradient if slot.scales is None else gradient * slot.scales
                tallies[key].unseen += gradient.square().sum(1)
        for key, gradient in zip(biases, found[len(weights) :], strict=False):
            if gradient is not None:
                tallies[key].bias += gradient.square().mean()
        return count

    for leaf in leaves:
        leaf.requires_grad_()
    probed = sum(map(probe, progress(range(len(batches)), "Measuring", unit="batch")))
    repeats = ceil(max(_LEAST_PROBES / len(batches), _LEAST_PROBED_ROWS / max(probed, 1)))
    for _ in range(min(repeats, _MOST_REPEATS) - 1):
        probed += sum(map(probe, range(len(batches))))
    for leaf in leaves:
        leaf.requires_grad_(False)
    task, size = probes.criterion.task, sum(weight.numel() for weight in weights.values())
    words = task.has_classes and task.last_axis and runner(batches[0])[0].shape[-1]
    return {key: tallies.pop(key).effect(max(probed, 1), words, size) for key in runner.slots}

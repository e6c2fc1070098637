"""Captures a torch model as a program with float weights, and checks the one against the other."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import lcm
from typing import Any

import torch
from torch import Tensor, nn

from bcdl.capture import check
from bcdl.capture.calls import Inputs, call, map_tensors, tensors_in
from bcdl.capture.refusal import NoGraph, no_graph, place, place_of
from bcdl.capture.rehearsal import Hopeless, Prompter, Rehearsal
from bcdl.capture.state import require_few_enough_weights
from bcdl.capture.walk import Walk
from bcdl.errors import BcdlError, require
from bcdl.graph import limits
from bcdl.graph.fold import fold
from bcdl.graph.program import PIXEL_SCALE, Program, Signature
from bcdl.methods.convert import freeze

__all__ = ["NoGraph", "lower"]

_BATCH = 3  # above 1, so that a squeeze leaves the batch alone


def lower(model: nn.Module, example: Inputs, signature: Signature | None = None) -> Program:
    """`example` is a batch as the model takes it; `signature` says how its first tensor is stored.
    Raises `NoGraph` for a model that runs, but cannot have a graph."""
    tensors = [_widened(x.detach().cpu()) for x in tensors_in(example)]
    batched = tensors and tensors[0].dim() > (len(tensors) == 1) and len(tensors[0])
    require(batched, "The example must be a batch: pass x[None].")
    require_few_enough_weights(model)
    plain = freeze(model, prune=False).cpu()
    if any(x is not _widened(x) for x in plain.parameters()):
        plain.float()
    flat = _Flat(plain, example)
    if any(x.shape[:1] != tensors[0].shape[:1] for x in tensors):
        flat.rehearse([tensors])
        raise no_graph("Each tensor of the example must be a batch, and all of one size")
    # A model may work on one example at a time, or only on as many as it was given.
    sizes = (_BATCH, 1, len(tensors[0]))
    batch = flat.rehearse(check.probes_near(tensors, size) for size in sizes)
    signature = signature or Signature(tuple(tensors[0].shape[1:]))
    walk = Walk(plain, flat.export(batch), flat.size, signature)
    unfolded = walk.program([tuple(x.shape[1:]) for x in tensors])

    spreads = dict(enumerate(map(check.spread, tensors)))
    program = fold(unfolded, spreads | ({0: 1 / PIXEL_SCALE} if signature.pixels else {}))
    if not program.layers:
        raise no_graph("This model has no Linear, Conv1d or Conv2d layer to compress")
    try:
        limits.check(program)
    except BcdlError as error:
        raise no_graph(f"This model is too large for a graph. It has {error}") from error
    probes = check.probes_near(
        tensors, lcm(check.PROBES, flat.size) if flat.fixed else check.PROBES
    )
    if difference := check.difference(program, flat.outputs, probes):
        path = check.first_to_differ(unfolded, walk.module_outputs, plain, flat.outputs, probes)
        raise no_graph(
            f"The captured graph differs from the model {difference}, starting in "
            f"{place(plain, path)}. A model that keeps state, draws random numbers, computes in "
            "low precision or depends on the batch size does this"
        )
    named = example.items() if isinstance(example, Mapping) else ()
    return replace(program, keywords=tuple(key for key, x in named if list(tensors_in(x))))


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() and x.element_size() < 4 else x


class _Flat(nn.Module):
    """The model as a function from tensors to tensors, with its other arguments built in."""

    def __init__(self, model: nn.Module, example: Inputs) -> None:
        super().__init__()
        self.model = model
        self.example = lambda xs: map_tensors(lambda _: next(xs), example)
        self.answers: list[Any] = []
        self.size, self.fixed = 0, False  # of the batch, and whether the model needs that size

    def forward(self, *xs: Tensor) -> list[Tensor]:
        with Prompter(self.answers):
            return self._call(xs)

    def _call(self, xs: Sequence[Tensor]) -> list[Tensor]:
        return list(tensors_in(call(self.model, self.example(x.clone() for x in xs))))

    @torch.no_grad()
    def outputs(self, xs: Sequence[Tensor]) -> list[Tensor]:
        """For any number of examples."""
        pieces = zip(*(x.split(self.size if self.fixed else len(x)) for x in xs), strict=True)
        try:
            return [torch.cat(ys) for ys in zip(*map(self._call, pieces), strict=True)]
        except Exception as error:
            where = place_of(self.model, error)
            raise no_graph(f"At another batch size, {where} fails: {error}") from error

    @torch.no_grad()
    def rehearse(self, batches: Iterable[list[Tensor]]) -> list[Tensor]:
        """The first of these batches that the model runs on."""
        for attempt, batch in enumerate(batches):
            try:
                with Rehearsal(batch) as rehearsal:
                    self._call(batch)
            except Hopeless as error:
                name, reason = error.args
                where = place_of(self.model, error)
                raise no_graph(f"Cannot compress {name} in {where}: {reason}") from None
            except Exception as error:
                failure = error
            else:
                self.answers, self.size, self.fixed = rehearsal.answers, len(batch[0]), attempt > 0
                return batch
        shapes = " and ".join(str(tuple(x.shape[1:])) for x in batch)
        raise BcdlError(
            f"The model cannot run on examples of shape {shapes}: {failure}"
        ) from failure

    def export(self, batch: list[Tensor]) -> torch.export.ExportedProgram:
        try:
            exported = torch.export.export(self, tuple(batch), strict=False)
            # This also removes in-place ops. What the table leaves out, such as conv, stays whole.
            return exported.run_decompositions({torch.ops.aten.prelu.default: _prelu})
        except Exception as error:
            cause = (str(error).strip() or repr(error)).splitlines()[0]
            where = place_of(self.model, error)
            raise no_graph(f"torch.export cannot capture {where}: {cause}") from error


def _prelu(x: Tensor, slopes: Tensor) -> Tensor:
    return x.relu() + x.clamp(max=0) * slopes.view(-1, *[1] * (x.dim() - 2))

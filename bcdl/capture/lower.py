"""Captures a torch model as a program with float weights, and checks the one against the other."""

from collections.abc import Mapping
from dataclasses import replace
from math import lcm

from torch import Tensor, nn

from bcdl.capture import check
from bcdl.capture.calls import Inputs, tensors_in
from bcdl.capture.flat import Flat
from bcdl.capture.refusal import NoGraph, place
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
    flat = Flat(plain, example)
    if any(x.shape[:1] != tensors[0].shape[:1] for x in tensors):
        flat.rehearse([tensors])
        raise NoGraph("Each tensor of the example must be a batch, and all of one size")
    # A model may work on one example at a time, or only on as many as it was given.
    sizes = (_BATCH, 1, len(tensors[0]))
    batch = flat.rehearse(check.probes_near(tensors, size) for size in sizes)
    signature = signature or Signature(tuple(tensors[0].shape[1:]))
    walk = Walk(plain, flat.export(batch), flat.size, signature)
    unfolded = walk.program([tuple(x.shape[1:]) for x in tensors])

    spreads = dict(enumerate(map(check.spread, tensors)))
    program = fold(unfolded, spreads | ({0: 1 / PIXEL_SCALE} if signature.pixels else {}))
    if not program.layers:
        raise NoGraph("This model has no Linear, Conv1d or Conv2d layer to compress")
    try:
        limits.check(program)
    except BcdlError as error:
        raise NoGraph(f"This model is too large for a graph. It has {error}") from error
    probes = check.probes_near(
        tensors, lcm(check.PROBES, flat.size) if flat.fixed else check.PROBES
    )
    if difference := check.difference(program, flat.outputs, probes):
        path = check.first_to_differ(unfolded, walk.module_outputs, plain, flat.outputs, probes)
        raise NoGraph(
            f"The captured graph differs from the model {difference}, starting in "
            f"{place(plain, path)}. A model that keeps state, draws random numbers, computes in "
            "low precision or depends on the batch size does this"
        )
    named = example.items() if isinstance(example, Mapping) else ()
    return replace(program, keywords=tuple(key for key, x in named if list(tensors_in(x))))


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() and x.element_size() < 4 else x

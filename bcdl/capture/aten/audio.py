"""The audio front end. Export would take it apart, so it passes as an operator of bcdl's own."""

from dataclasses import astuple

import torch
from torch import Tensor

from bcdl.capture.aten.call import Call, rule
from bcdl.capture.module import OpModule
from bcdl.capture.traced import Traced
from bcdl.graph import ops

torch.library.define("bcdl::log_mel", "(Tensor x, int[] settings) -> Tensor")


def whole(op: ops.LogMel, x: Tensor) -> Tensor:
    """The op on a batch, in a form that export keeps in one piece."""
    return torch.ops.bcdl.log_mel(x, astuple(op))


def _computed(x: Tensor, settings: list[int]) -> Tensor:
    return OpModule(ops.LogMel(*settings)).to(x)(x)


def _empty(x: Tensor, settings: list[int]) -> Tensor:
    return x.new_empty(x.shape[0], *ops.LogMel(*settings).shape(tuple(x.shape[1:])))


torch.library.impl("bcdl::log_mel", "default", _computed)
torch.library.register_fake("bcdl::log_mel", _empty)


@rule("log_mel")
def _log_mel(call: Call) -> Traced:
    x = call.x.through(ops.LogMel(*call["settings"]))
    return x.tape.traced(x.value, call.result)

"""The audio front end. Export would take it apart, so it passes as an operator of bcdl's own."""

import torch
from torch import Tensor

from bcdl.capture.aten.call import Call, rule
from bcdl.capture.module import OpModule
from bcdl.capture.traced import Traced
from bcdl.graph import ops


@torch.library.custom_op("bcdl::log_mel", mutates_args=())
def log_mel(x: Tensor, settings: list[int]) -> Tensor:
    return OpModule(ops.LogMel(*settings)).to(x)(x)


@log_mel.register_fake
def _empty(x: Tensor, settings: list[int]) -> Tensor:
    return x.new_empty(x.shape[0], *ops.LogMel(*settings).shape(tuple(x.shape[1:])))


@rule("log_mel")
def _log_mel(call: Call) -> Traced:
    x = call.x.through(ops.LogMel(*call["settings"]))
    return x.tape.traced(x.value, call.result)

"""The audio front end as a part of the model, so that its file takes raw samples."""

from collections.abc import Mapping
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor, nn

from bcdl.capture.aten.audio import log_mel
from bcdl.capture.module import OpModule
from bcdl.errors import require
from bcdl.graph.ops import LogMel


class Listening(nn.Module):
    """Takes (batch, samples) of 16-bit values, and gives `net` their (batch, bands, frames)."""

    def __init__(self, net: nn.Module, front_end: LogMel) -> None:
        super().__init__()
        self.front_end, self.log_mel, self.net = front_end, OpModule(front_end), net
        self.register_buffer("settings", torch.tensor(astuple(front_end)))
        self.register_load_state_dict_pre_hook(_refuse_another_front_end)

    def forward(self, x: Tensor) -> Any:
        whole = torch.compiler.is_exporting()
        x = log_mel(x, astuple(self.front_end)) if whole else self.log_mel(x)
        return self.net(x.flatten(2))


def _refuse_another_front_end(
    module: Listening, state: Mapping[str, Tensor], prefix: str, *_: Any
) -> None:
    """The net's shapes may fit all the same, and its answers would be wrong."""
    if (saved := state.get(f"{prefix}settings")) is not None:
        op = LogMel(*saved.tolist())
        require(
            op == module.front_end,
            f"These weights were trained with data.rate={op.rate} data.frame={op.frame} "
            f"data.hop={op.hop} data.bands={op.bands}. Give the same.",
        )

"""One vector for each text, as sentence-transformers makes it from a model's tokens."""

import json
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bcdl.errors import require
from bcdl.nets.hub.files import optional
from bcdl.nets.hub.folder import MODULES, POOLING, SENTENCE_FILES

_MODULES = ["Transformer", "Pooling", "Normalize"]
_MODES = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "lasttoken"}


@dataclass(frozen=True)
class Pooling:
    mode: str = "mean"
    normalises: bool = False

    def __call__(self, outputs: Any, attention_mask: Tensor | None = None) -> Tensor:
        tokens = outputs["last_hidden_state"]
        real = torch.ones_like(tokens[..., 0]) if attention_mask is None else attention_mask
        if self.mode != "mean":
            count = real.cumsum(1)
            real = real * (count == (1 if self.mode == "cls" else count[:, -1:]))
        shares = real.to(tokens.dtype)[:, None]
        pooled = (shares @ tokens / shares.sum(2, keepdim=True).clamp(min=1))[:, 0]
        return F.normalize(pooled, dim=1) if self.normalises else pooled

    def __str__(self) -> str:
        place = {"mean": "mean of the tokens", "cls": "first token"}.get(self.mode, "last token")
        return f"the {place}{', scaled to length 1' * self.normalises}"


def sentence_files(name: str) -> dict[str, bytes]:
    """Empty, unless it is a model of sentence-transformers."""
    if not optional(name, MODULES):
        return {}
    return {file: content for file in SENTENCE_FILES if (content := optional(name, file))}


def pooling_of(name: str, files: dict[str, bytes]) -> Pooling:
    if not files:
        return Pooling()
    modules = [module["type"].rpartition(".")[2] for module in json.loads(files[MODULES])]
    options = json.loads(files.get(POOLING, "{}"))
    flags = (key.removeprefix("pooling_mode_") for key, on in options.items() if on is True)
    modes = [_MODES.get(flag, flag) for flag in flags if flag != "include_prompt"]
    mode = options.get("pooling_mode") or "+".join(modes)
    require(
        modules in (_MODULES[:2], _MODULES) and mode in list(_MODES.values()),
        f"{name} makes its embedding by {', '.join(modules)}, pooling by {mode or 'unknown'}. "
        "net=hub takes a mean, a first or a last token, and no further layer. Pass the "
        "SentenceTransformer to bcdl.compress, with output='sentence_embedding'.",
    )
    return Pooling(mode, modules == _MODULES)

"""Hugging Face's models make use of `labels` themselves. bcdl keeps those apart as targets, so it
does what the model would have done with them."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from bcdl.tasks.task import IGNORED


def with_labels_applied(model: nn.Module, batch: Any) -> Any:
    if not isinstance(batch, Mapping) or not isinstance(batch.get("labels"), torch.Tensor):
        return batch
    labels, tokens = batch["labels"], batch.get("input_ids")
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        shift: Any = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        if shift is None or "decoder_input_ids" in batch:
            return batch
        real = (labels != IGNORED).long()
        return {"decoder_attention_mask": real, **batch, "decoder_input_ids": shift(labels=labels)}
    # A language model is given its text as labels, and each position is to tell the next token.
    repeats = isinstance(tokens, torch.Tensor) and tokens.shape == labels.shape
    if repeats and hasattr(model, "generate") and ((labels == tokens) | (labels == IGNORED)).all():
        return {**batch, "labels": F.pad(labels[:, 1:], (0, 1), value=IGNORED)}
    return batch

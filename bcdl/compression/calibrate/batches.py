"""The user's batches, regrouped so that calibration takes less time and memory."""

from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter
from random import Random

import torch
from torch import Tensor

from bcdl.capture.calls import Inputs, map_tensors, tensors_in, token_masks, unpadded
from bcdl.compression.network.base import Runner

_TOKENS = 512  # in a batch; a language model's logits for these take 100 MB


def regrouped(batches: list[Inputs], runner: Runner) -> list[Inputs]:
    """In a fixed random order, so that any share of them is a fair sample."""
    if all(map(_is_text, batches)):
        if all(_mask(batch) is not None for batch in batches) and _ignores_padding(runner, batches):
            batches = _by_length(batches)
        batches = [part for batch in batches for part in _split(batch, _TOKENS)]
    return Random(0).sample(batches, len(batches))


def _is_text(batch: Inputs) -> bool:
    """Whether it holds only whole numbers, for each token of each example."""
    tensors = list(tensors_in(batch))
    alike = len({tensor.shape for tensor in tensors}) == 1
    return alike and all(x.ndim == 2 and not x.is_floating_point() for x in tensors)


def _mask(batch: Inputs) -> Tensor | None:
    """Of a text that has one side only."""
    masks = token_masks(batch)
    return masks[0] if len(masks) == 1 else None


def _split(batch: Inputs, tokens: int) -> Iterator[Inputs]:
    count, length = next(tensors_in(batch)).shape
    size = max(1, tokens // length)
    for start in range(0, count, size):
        yield map_tensors(itemgetter(slice(start, start + size)), batch)


def _unpadded(example: Inputs) -> Inputs:
    mask = _mask(example)
    assert mask is not None
    return map_tensors(lambda x: x[:, mask[0]], example) if mask.any() else example


def _length(example: Inputs) -> int:
    return next(tensors_in(example)).shape[1]


def _by_length(batches: list[Inputs]) -> list[Inputs]:
    """Batches with no padding, which is often most of a batch of sentences."""
    groups = defaultdict(list)
    for example in (_unpadded(example) for batch in batches for example in _split(batch, 1)):
        groups[_length(example)].append(example)
    return [_joined(examples) for examples in groups.values()]


def _joined(examples: list[Inputs]) -> Inputs:
    columns = zip(*map(tensors_in, examples), strict=True)
    return map_tensors(lambda _: torch.cat(next(columns)), examples[0])


def _ignores_padding(runner: Runner, batches: list[Inputs]) -> bool:
    """Tried on the example with the most of it."""
    examples = (example for batch in batches for example in _split(batch, 1))
    example = max(examples, key=lambda x: _length(x) - _length(_unpadded(x)))
    first = runner(example)[0]
    (padded,) = unpadded([first], example, by_token=first.dim() == 3)
    try:
        (bare,) = unpadded(runner(short := _unpadded(example))[:1], short, padded.dim() == 3)
    except RuntimeError:  # the model takes one length only
        return False
    return padded.shape == bare.shape and bool((padded - bare).norm() <= 1e-3 * padded.norm())

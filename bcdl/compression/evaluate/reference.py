"""What the uncompressed model, or a teacher, answers."""

from functools import cached_property

import torch
from torch import Tensor, nn

from bcdl.capture.calls import Inputs, outputs_for
from bcdl.data.examples import Source
from bcdl.progress import progress

_KEPT_BYTES = 1 << 28


class Reference:
    """Outputs are computed once where they are small and of one shape, and else when asked for."""

    def __init__(self, model: nn.Module, examples: Source) -> None:
        self.model, self.examples = model, examples

    def __call__(self, positions: Tensor, seen: Inputs | None = None) -> list[Tensor]:
        """`seen` is these examples' inputs, if augmentation has changed them."""
        if seen is not None or self._kept is None:
            return self._computed(positions, seen)
        return [outputs[positions] for outputs in self._kept]

    @torch.no_grad()
    def _computed(self, positions: Tensor, seen: Inputs | None = None) -> list[Tensor]:
        return outputs_for(self.model, self.examples.batch(positions)[0] if seen is None else seen)

    @cached_property
    def _kept(self) -> list[Tensor] | None:
        kept: list[Tensor] = []
        for positions in progress(self.examples.in_order(), "Running the model", unit="batch"):
            outputs = self._computed(positions)
            shapes = [(len(self.examples), *output.shape[1:]) for output in outputs]
            if not kept and sum(4 * torch.Size(shape).numel() for shape in shapes) <= _KEPT_BYTES:
                kept = [
                    output.new_empty(shape) for output, shape in zip(outputs, shapes, strict=True)
                ]
            by_example = all(output.shape[:1] == positions.shape for output in outputs)
            if not by_example or [whole.shape for whole in kept] != shapes:
                return None
            for whole, output in zip(kept, outputs, strict=True):
                whole[positions] = output
        return kept

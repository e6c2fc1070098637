"""Which epoch early stopping keeps."""

from collections.abc import Sequence
from math import ceil

from bcdl.methods.base import NoisyLayer
from bcdl.training.recipe import Recipe


class Patience:
    """While the KL's weight rises or a method prunes, the loss must be free to rise too."""

    def __init__(self, layers: Sequence[NoisyLayer], recipe: Recipe) -> None:
        usual = max(layer.warmup_epochs for layer in layers)
        self.warmup = usual if recipe.warmup_epochs is None else recipe.warmup_epochs
        settled = recipe.epochs * max(layer.settles_at for layer in layers)
        self.first = max(1, ceil(self.warmup), ceil(settled))  # that counts
        self.epochs = recipe.patience

    def best(self, losses: Sequence[float]) -> int | None:
        """The epoch with the lowest validation loss, from 1. None if none counts."""
        counted = range(self.first, len(losses) + 1) if self.epochs else ()
        return min(counted, key=lambda epoch: losses[epoch - 1], default=None)

    def is_lost(self, losses: Sequence[float]) -> bool:
        best = self.best(losses)
        return bool(best and self.epochs and len(losses) - best >= self.epochs)

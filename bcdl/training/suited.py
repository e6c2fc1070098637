"""A recipe whose keys may be left to the data: 150 rows need other values than 100,000."""

from dataclasses import dataclass
from math import ceil
from typing import Any, Literal

from bcdl.training.recipe import Recipe

Auto = Literal["auto"]

_SMALL, _SMALL_BATCH = 5000, 64  # below so many examples, batches are of this size
_MOST_EPOCHS = 400
# A table's net is small and its inputs standardised, so it takes high rates, and more steps cost
# little. The full KL prunes features that a few hundred rows only just support.
_TABLE_STEPS, _TABLE = 1200, {"lr": 1e-2, "variance_lr": 5e-2, "kl_weight": 0.4}
_OTHER_STEPS = 600
# The usual recipe holds from this many examples. With fewer, the KL of a net for images would
# outweigh the data, so its weight falls in proportion, down to the second figure.
_PLENTY, _LEAST_KL_WEIGHT = 15_000, 0.01


@dataclass
class OpenRecipe(Recipe):
    """The `train.*` keys."""

    epochs: int | Auto = Recipe.epochs  # type: ignore[assignment]
    batch_size: int | Auto = Recipe.batch_size  # type: ignore[assignment]
    lr: float | Auto = Recipe.lr  # type: ignore[assignment]
    variance_lr: float | Auto | None = None  # type: ignore[assignment]
    kl_weight: float | Auto = Recipe.kl_weight  # type: ignore[assignment]

    def suited_to(self, examples: int, table: bool, usual_warmup: float) -> Recipe:
        """`table` says that an example is a row of features. `usual_warmup` is the method's."""
        usual: dict[str, Any] = vars(Recipe())
        usual["kl_weight"] = min(1, max(examples / _PLENTY, _LEAST_KL_WEIGHT))
        usual |= _TABLE if table else {}
        usual |= {"batch_size": _SMALL_BATCH} if examples < _SMALL else {}
        usual |= {"variance_lr": None} if self.lr != "auto" else {}
        size = usual["batch_size"] if self.batch_size == "auto" else self.batch_size
        enough = ceil((_TABLE_STEPS if table else _OTHER_STEPS) / ceil(examples / size))
        usual["epochs"] = min(max(enough, Recipe.epochs), _MOST_EPOCHS)
        keys = {key: usual[key] if value == "auto" else value for key, value in vars(self).items()}
        if self.epochs == "auto" and self.warmup_epochs is None:  # the same share of the run
            keys["warmup_epochs"] = usual_warmup * keys["epochs"] / Recipe.epochs
        keys["class_weights"] = self.class_weights
        return Recipe(**keys)

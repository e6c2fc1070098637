"""How to train. The defaults are the default recipe."""

from dataclasses import dataclass
from math import inf
from typing import Literal

from bcdl.errors import require

# float16 would need its loss scaled, and the price of tuning joins the gradients unscaled.
Precision = Literal["float32", "bfloat16"]


@dataclass
class Recipe:
    epochs: int = 5
    batch_size: int = 128
    lr: float = 1.5e-3
    variance_lr: float | None = None  # for log-variances; `lr` if unset
    scale_lr: float | None = None  # for the means of group scales; `lr` if unset
    weight_decay: float = 0.0  # decoupled, on weight means
    kl_weight: float = 1.0  # 1 gives the true ELBO
    warmup_epochs: float | None = None  # the KL's weight rises from 0; if unset, the method's own
    # auto, balanced, or a weight for each class, in their order or by name
    class_weights: Literal["auto", "balanced"] | list[float] | dict[str, float] | None = None
    remove_dead: bool = True  # stop computing units once they are pruned
    patience: int | None = None  # stop after so many epochs with no lower validation loss
    precision: Precision = "float32"  # of the products; weights stay in float32
    cuda_graphs: bool = False

    def __post_init__(self) -> None:
        for key in ("batch_size", "lr", "variance_lr", "scale_lr", "patience"):
            value = getattr(self, key)
            valid = value in (None, "auto") or 0 < value < inf
            require(valid, f"train.{key} must be above 0, not {value}.")
        for key in ("epochs", "weight_decay", "kl_weight", "warmup_epochs"):
            value = getattr(self, key)
            valid = value in (None, "auto") or 0 <= value < inf
            require(valid, f"train.{key} must be 0 or more, not {value}.")

"""How to compress. `Settings` are the keys of `bcdl compress`, and `Tuning` its `tune.*` keys."""

from dataclasses import dataclass, field
from math import inf, isnan
from numbers import Integral
from typing import Literal, get_args

from bcdl.codec import LARGEST_TILE
from bcdl.errors import require, suggest
from bcdl.graph.build import Build, Optimize, check_optimize
from bcdl.training.recipe import Precision

Runtime = Literal["onnx", "gguf"]

_LIMITS = ("max_bytes", "max_flash", "max_ram", "max_macs")


@dataclass
class Tuning:
    """The options of fine-tuning, which are also the `tune.*` keys.

    Attributes:
        epochs: More give a better file. 0 turns fine-tuning off.
        batch_size: Examples in an update.
        lr: Adam's rate for the integers, in steps. If unset, it is higher the shorter the run.
            After `max_compute` it is for the floats, in thousandths of a layer's usual weight.
        rate_weight: The price of size. With a limit on size it is only the first price.
        mac_weight: The price of multiply-adds: the loss, in nats, that all of them are worth.
        distill: The share of the loss that follows the teacher, by default the model itself. If
            unset, 0 where the loss that the model was trained with is known, and else 1.
        temperature: The heat of the softmax in that share.
        dropout: The probability of zeroing each input value. It helps dense nets.
        cuda_graphs: A fast path for GPUs.
        precision: Of the products: `float32` or `bfloat16`.
        augment: False keeps augmentation to training, for a file with no room for it.
        tile: The side of the squares of pixels that share a weight, in dense layers that read an
            image or a map. 1 shares none. If unset, short trials choose.
        normalise: Trains with BatchNorm behind the hidden layers, and folds it away.
        rounded_share: The end of the run, which trains on rounded weights and not on noisy ones.
    """

    epochs: int = 16
    batch_size: int = 128
    lr: float | None = None
    rate_weight: float = 0.55
    mac_weight: float = 0.0
    distill: float | None = None
    temperature: float = 2.0
    dropout: float = 0.0
    cuda_graphs: bool = False
    precision: Precision = "float32"
    augment: bool = True
    tile: int | None = None
    normalise: bool = False
    rounded_share: float = 0.3

    def __post_init__(self) -> None:
        for key in ("epochs", "batch_size"):
            value = getattr(self, key)
            require(isinstance(value, Integral), f"tune.{key} must be a whole number, not {value}.")
        for key in ("cuda_graphs", "augment", "normalise"):
            value = getattr(self, key)
            require(value in (False, True), f"tune.{key} must be true or false, not {value!r}.")
        for key in ("batch_size", "lr", "rate_weight", "temperature"):
            value = getattr(self, key)
            require(value is None or 0 < value < inf, f"tune.{key} must be above 0, not {value}.")
        for key in ("epochs", "mac_weight"):
            value = getattr(self, key)
            require(0 <= value < inf, f"tune.{key} must be 0 or more, not {value}.")
        require(
            self.precision in get_args(Precision),
            f"tune.precision must be float32 or bfloat16, not {self.precision!r}.",
        )
        require(
            self.tile is None
            or (isinstance(self.tile, Integral) and 0 < self.tile <= LARGEST_TILE),
            f"tune.tile must be a whole number from 1 to {LARGEST_TILE}, not {self.tile}.",
        )
        require(self.tile is not True, "tune.tile is a side, such as 2. If unset, trials choose.")
        require(0 <= self.dropout < 1, f"tune.dropout must be in [0, 1), not {self.dropout}.")
        for key in ("distill", "rounded_share"):
            value = getattr(self, key)
            require(0 <= (value or 0) <= 1, f"tune.{key} must be from 0 to 1, not {value}.")


@dataclass
class Settings:
    """What is left unset is chosen on validation data."""

    max_bytes: int | None = None
    max_error_increase: float | None = None  # percentage points, on validation data
    # Of integer C, linked for a Cortex-M0 at -Os, with its code and its stack.
    max_flash: int | None = None
    max_ram: int | None = None
    max_macs: int | None = None  # multiply-adds with a nonzero weight, for one example
    max_compute: float | None = None  # the share of the multiply-adds that stays, zeros included
    optimize: Optimize | None = None  # integer C, for size if unset
    threshold: float | None = None  # prune where the method's score, log alpha, reaches this
    step: float | None = None  # the rounding step, in posterior standard deviations
    bits: int | None = None  # a fixed width for every weight, in place of `step`
    runtime: Runtime | None = None  # round to a grid that it computes with, and store what it needs
    weights_only: bool = False  # store the state dict, and no graph
    allow_worse: bool = False  # accept a result whose verdict is `worse`
    tune: Tuning = field(default_factory=Tuning)

    @property
    def limits(self) -> dict[str, int]:
        """Those that were given, by their keys."""
        return {key: value for key in _LIMITS if (value := getattr(self, key)) is not None}

    @property
    def build(self) -> Build:
        return Build(self.optimize or "size", int(self.max_flash or 0), int(self.max_ram or 0))

    @property
    def constraints(self) -> str:
        """All that was given and may keep a file from being finer, as the user wrote it."""
        keys = (*_LIMITS, "max_compute", "max_error_increase", "bits", "step", "threshold")
        values = ((key, getattr(self, key)) for key in keys)
        return " and ".join(f"{key}={value}" for key, value in values if value is not None)

    def __post_init__(self) -> None:
        require(isinstance(self.tune, Tuning), "tune must be a bcdl.Tuning.")
        for key in ("threshold", "step", "max_error_increase", "max_compute", *_LIMITS):
            value = getattr(self, key)
            require(not isinstance(value, str), f"{key} must be a number, not {value!r}.")
        require(self.threshold is None or not isnan(self.threshold), "threshold must be a number.")
        for key in ("step", *_LIMITS):
            value = getattr(self, key)
            require(value is None or 0 < value < inf, f"{key} must be above 0, not {value}.")
        require(
            not self.weights_only or self.limits.keys() <= {"max_bytes"},
            "max_flash, max_ram and max_macs are budgets for C, which a weights-only file cannot "
            "be exported to. Leave weights_only out, or give max_bytes.",
        )
        require(
            not (self.weights_only and (self.tune.normalise or (self.tune.tile or 1) > 1)),
            "tune.normalise or tune.tile needs the model's graph. Leave it out, or weights_only.",
        )
        require(
            self.max_compute is None or 0 < self.max_compute <= 1,
            "max_compute is the share of the multiply-adds that may stay: above 0 and at most 1, "
            f"such as 0.5, and not {self.max_compute}.",
        )
        check_optimize(self.optimize)
        require(
            not (self.optimize and self.weights_only),
            "optimize is for C. Leave it out, or weights_only.",
        )
        bits, increase = self.bits, self.max_error_increase
        require(bits is None or bits in range(2, 17), f"bits must be from 2 to 16, not {bits}.")
        if (runtime := self.runtime) is not None:
            known = get_args(Runtime)
            require(
                runtime in known, f"There is no runtime {runtime!r}. {suggest(str(runtime), known)}"
            )
            require(bits in (None, 4, 8), f"runtime={runtime} takes bits=4 or bits=8, not {bits}.")
            for key in ("step", "max_flash", "max_ram"):
                require(getattr(self, key) is None, f"Give {key} or runtime, not both.")
        if runtime == "gguf":
            require(
                self.max_compute in (None, 1),
                "Give max_compute or runtime=gguf, not both: a GGUF keeps the model's widths, so "
                "llama.cpp would be no faster.",
            )
            require(
                not self.tune.epochs or self.tune == Tuning(),
                "runtime=gguf does not fine-tune. Leave tune out.",
            )
            require(
                bits != 4 or self.max_bytes is None,
                "With runtime=gguf, bits=4 fixes the size. Give max_bytes without it, for a small "
                "download of an 8-bit GGUF.",
            )
        require(bits is None or self.step is None, "Give step or bits, not both.")
        require(
            increase is None or 0 <= increase < inf,
            f"max_error_increase must be 0 or more percentage points, not {increase}.",
        )

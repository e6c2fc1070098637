"""The keys of every command, with their types and defaults."""

from dataclasses import dataclass, field, fields
from math import inf, isfinite
from pathlib import Path
from typing import Any, Literal

from bcdl.compression.settings import Settings
from bcdl.errors import require
from bcdl.tasks import Kind
from bcdl.training.suited import OpenRecipe

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel carries conf/ inside the package, and a checkout has it alongside.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

VERSION = 3  # of the files in a job's folder
# These chose features and splits otherwise before version 3, and still do with `legacy`.
_CHANGED_READERS = [f"bcdl.data.{name}.load" for name in ("csv", "npz", "audio_folder")]
_HUB = "bcdl.runs.commands.hub.net"
FROM_FILE = "bcdl.nets.from_file.build"  # the net of init=model.tflite or model.onnx

Group = dict[str, Any]  # a `_target_`, and the options that its signature allows


@dataclass
class Teacher:
    """The net that tuning distils from: a trained run, or one to train first."""

    run: str | None = None
    net: Group | None = None  # the student's, if unset
    model: Group | None = None  # plain training, if unset
    train: OpenRecipe = field(default_factory=OpenRecipe)
    seed: int = 0  # its own, so that one teacher serves every seed of a student

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**32, f"teacher.seed must be from 0 to {2**32 - 1}.")


@dataclass
class Pixels:
    """A net gets (pixel / scale - mean) / std, as from torchvision's ToTensor and Normalize."""

    scale: float = 255.0
    mean: float | list[float] = 0.0  # or one for each channel
    std: float | list[float] = 1.0

    def __post_init__(self) -> None:
        means, stds = (v if isinstance(v, list) else [v] for v in (self.mean, self.std))
        require(all(map(isfinite, means)), "pixels.mean must be finite.")
        require(
            all(0 < value < inf for value in (self.scale, *stds)),
            "pixels.scale and pixels.std must be above 0.",
        )


@dataclass
class Config(Settings):
    """One schema for all commands, so that one experiment serves train, compress and run."""

    model: Group = field(default_factory=dict)
    net: Group = field(default_factory=dict)
    data: Group = field(default_factory=dict)
    pixels: Pixels | None = None  # -1..1, if unset
    augment: Group = field(default_factory=dict)  # empty for none
    optimizer: Group = field(default_factory=dict)  # empty for Adam
    schedule: Group = field(default_factory=dict)  # empty for linear
    train: OpenRecipe = field(default_factory=OpenRecipe)
    teacher: Teacher = field(default_factory=Teacher)
    task: Kind | None = None  # inferred from the targets, if unset
    metric: Literal["error", "balanced_error"] | None = None  # if unset, by the class weights
    output: int | str | None = None  # of several, the one that is kept and checked
    init: str | None = None
    tensorboard: bool = False
    mlflow: bool = False
    samples: int = 0
    unfamiliar: Group = field(default_factory=dict)  # a choice of `data`, by name, and its keys
    seed: int = 0
    device: str = "auto"
    threads: int | None = None
    run: str | None = None
    file: str | None = None
    input: str | None = None
    decimal: Literal["point", "comma"] | None = None
    runs: str = "outputs"
    nets: list[Literal["lenet300", "lenet5", "vgg"]] = field(
        default_factory=lambda: ["lenet300", "lenet5"]
    )
    format: Literal["onnx", "c", "torch", "safetensors", "transformers", "gguf"] = "onnx"
    integer: bool = False
    prefix: str = "model"
    name: str = "model"
    out: str | None = None
    overwrite: bool = False
    resume: str | None = None
    version: int = VERSION  # no key: a stored job is rebuilt as its own release built it

    def __post_init__(self) -> None:
        self.weights_only = self.weights_only or self.from_hub
        super().__post_init__()
        if self.version < 3 and self.data.get("_target_") in _CHANGED_READERS:
            self.data = self.data | {"legacy": True}
        require(self.samples >= 0, f"samples must be 0 or more, not {self.samples}.")
        require(0 <= self.seed < 2**32, f"seed must be from 0 to {2**32 - 1}, not {self.seed}.")
        require(self.nets, "nets is empty. Name one or more, as in nets=[lenet5].")
        threads = self.threads
        require(threads is None or threads > 0, f"threads must be 1 or more, not {threads}.")
        require(not (self.run and self.file), "Give run or file, not both.")
        require(
            not (self.file and self.samples),
            "samples needs a posterior, and a .bcdl file holds none. Give run=DIR instead.",
        )

    @property
    def from_hub(self) -> bool:
        return self.net.get("_target_") == _HUB

    @property
    def settings(self) -> Settings:
        return Settings(**{key.name: getattr(self, key.name) for key in fields(Settings)})


_OUT = ("out", "overwrite")
_C = ("integer", "optimize", "prefix", "name")
_JOB = ("experiment", "seed", "device", "threads", "resume", *_OUT)
OPTIONAL_GROUPS = ("augment", "optimizer", "schedule")  # the default choice of each is empty
LOGGERS = ("tensorboard", "mlflow")
_TRAIN = ("model", "net", "data", "pixels", *OPTIONAL_GROUPS, "task", "train", "init", *LOGGERS)
_COMPRESS = (*(key.name for key in fields(Settings)), "metric", "output", "teacher")

# What each command takes on its command line.
KEYS = {
    "train": (*_TRAIN, *_JOB),
    "compress": ("run", "init", "net", *_COMPRESS, "data", "pixels", "augment", "task", *_JOB),
    "eval": ("run", "file", "samples", "unfamiliar", "data", "task", *_JOB),
    "run": (*_TRAIN, "samples", "unfamiliar", *_COMPRESS, *_JOB),
    "predict": ("file", "input", "decimal", "task"),
    "inspect": ("file",),
    "export": ("file", "format", *_C, "data", "task", "allow_worse", *_OUT),
    "report": ("runs", *_OUT),
    "papers": ("nets", "net", "data", "train", "seed", "device", "threads", "allow_worse", "out"),
}
JOBS = ("train", "compress", "eval", "run")  # these keep a record, resume and sweep
GROUPS = ("model", "net", "data", *OPTIONAL_GROUPS, "experiment")
PATHS = (
    *("out", "resume", "run", "runs", "file", "input", "init", "teacher.run"),
    *("data.path", "data.root", "unfamiliar.path", "unfamiliar.root"),
    *("net.source", "model.source", "teacher.net.source", "teacher.model.source"),
)


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested values under the dotted names that a user types."""
    flat = {}
    for key, value in values.items():
        nested = isinstance(value, dict) and value
        flat.update(flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value})
    return flat

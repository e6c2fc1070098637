"""A compressed model, as users hold it."""

import warnings
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from bcdl.codec import file
from bcdl.codec.state import GRAPH, State
from bcdl.data.columns import matrix
from bcdl.data.usual import suspicion
from bcdl.errors import BcdlError, FormatError, WorseError, require
from bcdl.export.gguf.blocks import is_on_grid
from bcdl.export.ort import require_onnx
from bcdl.foreign import other_kind
from bcdl.graph import interpreter
from bcdl.graph.build import Optimize
from bcdl.graph.limits import MAX_FILE_BYTES
from bcdl.graph.program import Program
from bcdl.graph.weights import Array
from bcdl.nets.hub import require_transformers
from bcdl.storage import write_atomically
from bcdl.tasks.task import Task

if TYPE_CHECKING:
    from torch import nn

    from bcdl.export.integer import Firmware

Module = TypeVar("Module", bound="nn.Module")

_BUILT_IN = "Pass its tensors alone: the example's other arguments are built into the file."


class CompressedModel:
    """The bytes of a `.bcdl` file, decoded. What it predicts is what the file predicts.

    Attributes:
        content: The file's bytes.
        check: Its `Check` against the model. None for a file from before format version 3.
    """

    def __init__(self, content: bytes) -> None:
        self.content = content
        self.stored, self.layer_bytes, self.check = file.decode(content)

    @property
    def nbytes(self) -> int:
        """The length of the file."""
        return len(self.content)

    @property
    def weights_only(self) -> bool:
        """Whether it holds a state dict for `load_into`, and no graph."""
        return isinstance(self.stored, State)

    @property
    def program(self) -> Program:
        require(
            GRAPH not in self.attachments,
            "This file's graph is for ONNX Runtime: call bcdl.load(FILE).to_onnxruntime(), or "
            "export it with format=onnx.",
        )
        require(
            "config.json" not in self.attachments,
            "This file holds a model of transformers: call bcdl.load(FILE).to_torch(), or export "
            "it with format=transformers.",
        )
        if isinstance(self.stored, State):
            raise BcdlError(
                "This file holds weights only, so it runs in the model's own class: call "
                "bcdl.load(FILE).load_into(model), or export it with format=safetensors."
            )
        return self.stored

    @property
    def state(self) -> State:
        if isinstance(self.stored, Program):
            raise BcdlError(
                "This file holds a graph, whose layers are folded and cut down, so they no longer "
                "fit the model's own class. Use predict, to_torch or another export, or compress "
                "again with weights_only=True."
            )
        return self.stored

    @property
    def runtime(self) -> str | None:
        """The `runtime` that it was made for, if any."""
        stored = self.stored
        for_onnx = GRAPH in self.attachments if isinstance(stored, State) else stored.runtime_bits
        if for_onnx:
            return "onnx"
        in_blocks = all(is_on_grid(layer.weights) for layer in stored.layers.values())
        return "gguf" if in_blocks and self.attachments else None

    @property
    def attachments(self) -> Mapping[str, bytes]:
        """The files that travel in it, such as `config.json` and `tokenizer.json`, by name."""
        return self.stored.attachments if isinstance(self.stored, State) else {}

    @property
    def task(self) -> Task | None:
        """None if the model came with no data, and nobody said."""
        return self.stored.task

    @property
    def macs(self) -> int:
        """Multiply-adds for one example."""
        return self.program.macs

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one example, for the first input."""
        return self.program.signature.shape

    @property
    def class_names(self) -> tuple[str, ...]:
        """Of the classes, labels or quantities: their numbers, unless the data named them."""
        task = self.task or Task()
        if task.names:
            return task.names
        return task.named(task.width(self.program.output_shape))

    @property
    def feature_names(self) -> tuple[str, ...]:
        """One for each input, if the model was trained on a table."""
        return self.program.signature.feature_names

    def predict(self, x: Any = None, *more: ArrayLike, **keywords: ArrayLike) -> Any:
        """What the model gives for a batch: an array, or a tuple if it has several outputs.

        Each example may also be flat, or have extra axes of size 1. A model of a table also takes
        a mapping of columns, or a DataFrame, which a model of a log cuts as the command does.
        """
        program, signature = self.program, self.program.signature
        if signature.columns and (isinstance(x, Mapping) or hasattr(x, "columns")):
            frame, x = x, matrix(signature.columns, x)
            if signature.window:
                from bcdl.data.windows import cut, table_of  # polars is slow to import

                require(len(x), "The table has no rows.")
                x, _ = cut(table_of(frame, len(x)), x, signature)
        elif isinstance(x, Mapping):
            x, keywords = None, {**x, **keywords}
        elif keywords and not more and x is not None and "x" in program.keywords:
            x, keywords = None, {"x": x, **keywords}
        # An optional input that is None was built in, as any argument that is no tensor.
        given = [batch for batch in (x, *more) if batch is not None]
        keywords = {key: batch for key, batch in keywords.items() if batch is not None}
        wanted = program.keywords[len(given) :]
        require(
            not keywords or keywords.keys() == set(wanted),
            f"This model takes {', '.join(program.keywords) or 'no keywords'}, "
            f"and got {', '.join(keywords)}. {_BUILT_IN}",
        )
        given += [keywords[key] for key in wanted if keywords]
        batches = list(map(_floats, given))
        program.check_batches([batch.shape for batch in batches])
        if warning := suspicion(batches[0], program):
            warnings.warn(warning, stacklevel=2)
        return interpreter.predict(program, *batches)

    def load_into(self, model: Module) -> Module:
        """Gives `model` every parameter and buffer of a weights-only file, and returns it in
        evaluation mode, with its layers narrowed to the file's. If a tensor does not fit, it is
        named and nothing changes."""
        from torch import nn

        from bcdl.capture.loading import load_into
        from bcdl.methods.convert import noisy_layers, unwrap

        require(isinstance(model, nn.Module), "Pass load_into a torch module, already built.")
        require(not noisy_layers(model), "Load into the plain model, and convert it afterwards.")
        load_into(self.state, unwrap(model))
        return model.eval()

    def save(self, path: str | PathLike[str]) -> None:
        """Writes the file whole, or not at all."""
        write_atomically(Path(path), self.content)

    def to_torch(self) -> "nn.Module":
        """A module that takes what `predict` takes, as float tensors. A file that was made with
        `net=hub` or `processor` gives the model in its own class of transformers."""
        if "config.json" in self.attachments:
            require_transformers("to_torch")
        from bcdl.capture.module import ProgramModule
        from bcdl.export.transformers import model_of

        return model_of(self.state) if self.weights_only else ProgramModule(self.program).eval()

    def to_processor(self) -> Any:
        """The tokenizer or processor of a file that was made with `net=hub` or `processor`."""
        require_transformers('to_processor, unlike attachments["tokenizer.json"],')
        from bcdl.export.transformers import processor_of

        return processor_of(self.state)

    def to_onnxruntime(self, options: Any = None) -> Any:
        """An `InferenceSession` on the CPU, for a file with a graph or one that was made with
        `runtime="onnx"`. It needs no torch.

        Args:
            options: ONNX Runtime's `SessionOptions`.
        """
        require_onnx("to_onnxruntime")
        from bcdl.export.ort.stored import content_of, session_of

        return session_of(content_of(self.stored), options)

    def to_integer(
        self,
        examples: ArrayLike | None = None,
        *,
        optimize: Optimize | None = None,
        allow_worse: bool = False,
    ) -> "Firmware":
        """Integer C, to write or to run in numpy. It takes `uint8_t` if the inputs are bytes, as
        they are or scaled all alike, such as over 255.

        Args:
            examples: A batch as `predict` takes it. The C is compared with the file on these. A
                file that holds no activation ranges needs them, to measure those on.
            optimize: "size" or "speed"; by default the file's. Both give the same bits.
            allow_worse: Accept a file whose verdict is `worse` and C that is much worse than the
                file, each else a `WorseError`, and examples that are too few, or on another scale
                than the model's data.
        """
        from bcdl.export.integer import Firmware
        from bcdl.export.integer.checks import checked_firmware

        program = self.program.optimized(optimize)
        require_fit_to_export(self, allow_worse)
        if examples is None or len(program.input_shapes) > 1:
            return Firmware(program, self.content)
        batch = _floats(examples)
        if str(getattr(examples, "dtype", "")).endswith("uint8"):
            batch = batch.astype(np.uint8)
        return checked_firmware(program, self.content, batch, "examples", allow_worse)

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return type(self), (self.content,)

    def __repr__(self) -> str:
        if isinstance(self.stored, State):
            return f"CompressedModel({self.nbytes:,} bytes, {len(self.stored.entries)} tensors)"
        sides = self.stored.input_shapes, self.stored.output_shapes
        takes, gives = (", ".join(map(str, shapes)) for shapes in sides)
        return (
            f"CompressedModel({self.nbytes:,} bytes, {self.macs:,} multiply-adds, "
            f"{takes} -> {gives})"
        )


def require_fit_to_export(model: CompressedModel, allow_worse: bool) -> None:
    if model.check and model.check.verdict == "worse" and not allow_worse:
        remedy = "Compress it again to a larger size, or export it with allow_worse=true."
        raise WorseError(f"{model.check} {remedy}", model)


def _floats(batch: Any) -> Array:
    if isinstance(batch, str | int | float):
        raise BcdlError(f"{batch!r} is no batch. {_BUILT_IN}")
    if hasattr(batch, "detach"):  # numpy reads no tensor that is on a GPU, in bfloat16 or tracked
        batch = batch.detach().float().cpu()
    try:
        return np.asarray(batch, dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise BcdlError(
            f"Give each input as an argument of its own, in numbers: {error}"
        ) from error


def load(path: str | PathLike[str]) -> CompressedModel:
    """Opens a `.bcdl` file. It needs no torch, and runs no code from the file."""
    path = Path(path)
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise FormatError(f"It is longer than the format's limit of {MAX_FILE_BYTES:,} bytes.")
        with path.open("rb") as opened:  # another kind of file may be too long to read
            start = opened.read(len(file.MAGIC))
        return CompressedModel(path.read_bytes() if start == file.MAGIC else start)
    except FormatError as error:
        kind = other_kind(path, ".bcdl")
        cause = f"It is {kind}. `bcdl compress init=` takes torch weights, TFLite and ONNX."
        raise FormatError(f"Cannot open {path}. {cause if kind else error}") from error

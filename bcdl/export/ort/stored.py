"""From what a file holds to its ONNX model, its session and its export."""

import json
from pathlib import Path
from typing import Any

from onnx import helper
from onnxruntime import InferenceSession

from bcdl.codec.file import Model
from bcdl.codec.state import GRAPH, State, array_of
from bcdl.errors import BcdlError, FormatError, require
from bcdl.export import onnx
from bcdl.export.footprint import Footprint, write_files
from bcdl.export.ort.graphs import HELD, parsed
from bcdl.export.ort.kernels import Held, Layer, filled
from bcdl.graph.program import Range
from bcdl.graph.weights import Array
from bcdl.nets.hub.folder import folder_of

_OPTIONS = "graph.json"


def attachments(template: bytes, bits: int, ranges: dict[str, Range]) -> dict[str, bytes]:
    return {GRAPH: template, _OPTIONS: json.dumps({"bits": bits, "ranges": ranges}).encode()}


def content_of(stored: Model) -> bytes:
    """The bytes of its `model.onnx`."""
    if not isinstance(stored, State):
        return onnx.model_of(stored).SerializeToString()
    require(
        GRAPH in stored.attachments,
        "This file holds weights only, and no graph for ONNX Runtime. Compress the model again "
        "with runtime=onnx, or export it with format=safetensors. A file that was made with "
        "runtime=gguf takes format=gguf.",
    )
    template = parsed(stored.attachments[GRAPH])
    try:
        model = filled(template, _held(stored))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise FormatError(f"The file's ONNX graph does not fit its weights: {error!r}.") from error
    if stored.task and stored.task.names:
        helper.set_model_props(model, {"class_names": json.dumps(stored.task.names)})
    return model.SerializeToString()


def session_of(content: bytes, options: Any = None) -> InferenceSession:
    try:
        return InferenceSession(content, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors have no common class
        raise BcdlError(f"ONNX Runtime cannot run this graph. Upgrade it. {error}") from error


def file_names(stored: Model) -> list[str]:
    return ["model.onnx", *_beside(stored)]


def _beside(stored: Model) -> dict[str, bytes]:
    return folder_of(stored.attachments) if isinstance(stored, State) else {}


def write(stored: Model, folder: Path) -> Footprint:
    """Writes `model.onnx`, with the tokenizer and the config if the file has them."""
    session = session_of(content := content_of(stored))
    takes, gives = (
        ", ".join(port.name for port in ports)
        for ports in (session.get_inputs(), session.get_outputs())
    )
    return Footprint(
        write_files(folder, {"model.onnx": content, **_beside(stored)}),
        flash=len(content),
        ram=len(content),
        note="Flash is the length of model.onnx. RAM is an estimate, which counts its constants "
        "but neither activations nor the runtime.",
        check=f"onnxruntime opens the model, from {takes} to {gives}. Any check above was made on "
        "this same graph.",
    )


def _held(state: State) -> Held:
    options = json.loads(state.attachments[_OPTIONS])
    layers, exact = dict[str, Layer](), dict[str, Array]()
    for weight, bias, transposed, weights in state.layers.values():
        layers |= {HELD + name: Layer(weights, transposed) for name in weight.names}
        exact |= {HELD + name: weights.bias for name in (bias.names if bias else ())}
    for entry, content in state.exact.items():
        exact |= dict.fromkeys((HELD + name for name in entry.names), array_of(entry, content))
    ranges = {name: Range(*ends) for name, ends in options["ranges"].items()}
    return Held(layers, exact, ranges, options["bits"])

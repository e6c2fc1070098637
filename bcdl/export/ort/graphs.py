"""Building and reading ONNX graphs. A *template* is a graph without its weights: it takes each as
an input whose name starts with `HELD`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError, Message
from numpy.typing import ArrayLike
from onnx import ModelProto, NodeProto, TensorProto, defs, helper, numpy_helper

from bcdl.errors import FormatError
from bcdl.graph.weights import Array

HELD = "state:"
# StringNormalizer names a locale, which the C library may take for a path.
_STANDARD = {op.name for op in defs.get_all_schemas() if not op.domain} - {"StringNormalizer"}


class Builder:
    """Collects nodes and constants. Each method returns the name of the tensor that it makes."""

    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, Array] = {}

    def node(self, kind: str, *inputs: str, to_be: str = "", **attributes: Any) -> str:
        name = to_be or f"{self.prefix}t{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def constant(self, array: Array) -> str:
        name = f"{self.prefix}c{len(self.constants)}"
        self.constants[name] = array
        return name

    def floats(self, values: ArrayLike) -> str:
        return self.constant(np.asarray(values, np.float32))

    def integers(self, values: ArrayLike) -> str:
        return self.constant(np.asarray(values, np.int64))

    def initializers(self, names: Iterable[str]) -> Iterator[TensorProto]:
        return (numpy_helper.from_array(self.constants[name], name) for name in names)


def parsed(content: bytes) -> ModelProto:
    """A stored template. ONNX can name a file through a tensor, and a library through an op
    outside its standard, so both are refused at any depth. Only the graph is taken over."""
    try:
        model = ModelProto.FromString(content)
    except DecodeError as error:
        raise FormatError("The file's ONNX graph is damaged. Copy it again.") from error
    model.DiscardUnknownFields()  # a newer runtime might read them
    for part in parts(model):
        if isinstance(part, TensorProto) and (part.external_data or part.data_location):
            raise FormatError("The file's ONNX graph names an outside file, so it is not opened.")
        if isinstance(part, NodeProto) and (part.domain or part.op_type not in _STANDARD):
            raise FormatError(
                f"The ONNX graph has the op {part.op_type!r}. bcdl takes only the standard ops of "
                "the installed onnx, as others can load a library."
            )
    standard = [each for each in model.opset_import if not each.domain]
    return ModelProto(graph=model.graph, opset_import=standard, ir_version=model.ir_version)


def parts(message: Any) -> Iterator[Any]:
    """It, and every message inside it."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for each in [value] if isinstance(value, Message) else value:
                yield from parts(each)


def reads(node: NodeProto) -> list[str]:
    """Its inputs, and what its branches and loops read."""
    return [name for part in parts(node) if isinstance(part, NodeProto) for name in part.input]


def options(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


class Links:
    """Which node makes each tensor of a graph, and which read it."""

    def __init__(self, model: ModelProto) -> None:
        self.maker = {name: node for node in model.graph.node for name in node.output}
        self._readers = defaultdict(list, {x.name: [NodeProto()] for x in model.graph.output})
        for node in model.graph.node:
            for name in reads(node):
                self._readers[name].append(node)

    def all(self, name: str, kind: str) -> list[NodeProto]:
        """The nodes of this kind that read this tensor."""
        return [node for node in self._readers[name] if node.op_type == kind]

    def only(self, name: str, *kinds: str) -> NodeProto | None:
        """The one node that reads this tensor, if it is of such a kind."""
        readers = self._readers[name]
        return readers[0] if len(readers) == 1 and readers[0].op_type in kinds else None


def needed(nodes: Iterable[NodeProto], outputs: Iterable[str]) -> tuple[list[NodeProto], set[str]]:
    """The nodes that the outputs depend on, and all that those read."""
    kept, wanted = [], set(outputs)
    for node in reversed(list(nodes)):
        if wanted.intersection(node.output):
            kept.append(node)
            wanted.update(reads(node))
    return kept[::-1], wanted

"""Captures a torch model as a program with float weights."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from bcdl.capture.aten import Traced, translate
from bcdl.errors import BcdlError, require
from bcdl.graph import limits, ops
from bcdl.graph.fold import fold_affines
from bcdl.graph.program import PIXEL_SCALE, PIXEL_SHIFT, Node, Program, Signature, canonical
from bcdl.methods.convert import freeze

_BATCH = 3  # above 1, so that a squeeze leaves the batch alone


def lower(model: nn.Module, example: Tensor, signature: Signature | None = None) -> Program:
    """`example` is a batch as the model takes it; `signature` says how such data is stored."""
    require(example.dim() > 1 and len(example), "The example must be a batch: pass x[None].")
    batch = example[:1].detach().cpu().repeat_interleave(_BATCH, 0)
    plain = freeze(model, prune=False).cpu()
    try:
        with torch.no_grad():
            plain(batch.clone())
    except (RuntimeError, TypeError) as error:
        shape = tuple(example.shape[1:])
        raise BcdlError(f"The model cannot run on examples of shape {shape}: {error}") from error
    try:
        exported = torch.export.export(plain, (batch,), strict=False)
        # This also removes in-place ops. What the table leaves out, conv and linear, stays whole.
        exported = exported.run_decompositions({torch.ops.aten.prelu.default: _prelu})
    except Exception as error:
        raise BcdlError(
            "torch.export cannot capture this model, as happens when forward branches on its "
            f"data: {str(error).strip().splitlines()[0]}"
        ) from error
    program = _Walk(plain, exported, signature or Signature(tuple(example.shape[1:]))).program()
    require(program.layers, "This model has no Linear, Conv1d or Conv2d layer to compress.")
    limits.check(program)
    return fold_affines(program)


def _prelu(x: Tensor, slopes: Tensor) -> Tensor:
    return x.relu() + x.clamp(max=0) * slopes.view(-1, *[1] * (x.dim() - 2))


class _Walk:
    """Goes through the exported graph, computing what is constant and recording what is not."""

    def __init__(
        self, model: nn.Module, exported: torch.export.ExportedProgram, signature: Signature
    ) -> None:
        # A module that is used twice has two names. Posteriors go by the first; export may not.
        first = {module: name for name, module in model.named_modules()}
        self.names = {name: first[m] for name, m in model.named_modules(remove_duplicate=False)}
        self.graph, self.signature = exported.graph, signature
        self.nodes: list[Node] = []
        self.shapes = [canonical(signature.net_shape)]
        self.specs = {spec.arg.name: spec.target for spec in exported.graph_signature.input_specs}
        self.state = {**exported.state_dict, **exported.constants}
        self.results = exported.graph_signature.user_outputs
        self.known: dict[str, Any] = {}

    def program(self) -> Program:
        require(len(self.results) == 1, "The model must return one tensor.")
        (last,) = (node for node in self.graph.nodes if node.name == self.results[0])
        wanted = {last}
        for node in reversed(self.graph.nodes):
            if node in wanted:
                wanted.update(node.all_input_nodes)
        for node in self.graph.nodes:
            if node in wanted:
                self.known[node.name] = self._visit(node)
        result = self.known[last.name]
        require(isinstance(result, Traced), "The model's output does not depend on its input.")
        return Program(self.signature, tuple(self.nodes), result.shape)

    def _visit(self, node: fx.Node) -> Any:
        if node.op == "placeholder":
            target = self.specs[node.name]
            return self._input() if target is None else self.state[target]
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda n: self.known[n.name])
        if node.op == "call_function" and not _traced((*args, *kwargs.values())):
            return node.target(*args, **kwargs)  # type: ignore[operator]
        try:
            if node.target is operator.getitem:
                require(args[1] == 0, "only an op's first result can be used")
                return args[0]
            return self._call(node, args, kwargs)
        except BcdlError as error:
            path, kind = [("", "the model"), *node.meta.get("nn_module_stack", {}).values()][-1]
            place = (
                f"module {path!r} ({kind.rsplit('.', 1)[-1]})" if path else "the model's forward"
            )
            raise BcdlError(
                f"Cannot compress {_name(node)} in {place}: {error}. Replace it with a supported "
                "op: Linear, Conv1d, Conv2d, BatchNorm, an activation, pooling, a reshape, "
                "an add or a concatenation."
            ) from error

    def _input(self) -> Traced:
        value = 0
        if self.signature.pixels:
            scaling = (np.array([constant], np.float32) for constant in (PIXEL_SCALE, PIXEL_SHIFT))
            value = self._emit(ops.Affine(*scaling), value)
        return Traced(value, self.signature.net_shape)

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Traced:
        require(isinstance(node.target, torch._ops.OpOverload), "the file format has no such op")
        parameters = node.target._schema.arguments  # type: ignore[union-attr]
        given = {parameter.name: parameter.default_value for parameter in parameters}
        given |= dict(zip(given, args, strict=False)) | kwargs
        result = node.meta["val"]
        result = result[0] if isinstance(result, tuple | list) else result
        shape = tuple(result.shape[1:])
        weight = node.all_input_nodes[1].name if len(node.all_input_nodes) > 1 else ""
        origin = (self.specs.get(weight) or node.name).removesuffix("weight").rstrip(".")

        op = translate(_name(node), given, shape, self.names.get(origin, origin))
        require(result.shape[:1] == (_BATCH,), "it moves numbers between examples")
        require(result.is_floating_point(), "its result is not a float")
        inputs = [x.value for x in _traced(given.values())]
        value = inputs[0] if op is None else self._emit(op, *inputs)
        if self.shapes[value] != canonical(shape):
            value = self._emit(ops.Reshape(canonical(shape)), value)
        return Traced(value, shape)

    def _emit(self, op: ops.Op, *inputs: int) -> int:
        self.shapes.append(op.shape(*(self.shapes[value] for value in inputs)))
        self.nodes.append(Node(op, inputs))
        return len(self.nodes)


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).split(".")[0]


def _traced(arguments: Any) -> list[Traced]:
    flat = (x for item in arguments for x in (item if isinstance(item, list | tuple) else [item]))
    return [x for x in flat if isinstance(x, Traced)]

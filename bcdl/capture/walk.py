"""Goes through an exported graph, computing what is constant and recording what is not."""

import operator
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from bcdl.capture.aten import RULES, Call
from bcdl.capture.refusal import UNKNOWN_OP, NoGraph, place
from bcdl.capture.traced import Tape, Traced
from bcdl.errors import BcdlError, require
from bcdl.graph import ops
from bcdl.graph.ops import Shape, canonical
from bcdl.graph.program import Node, Program, Signature
from bcdl.torch_internals import default_arguments


class Walk:
    """`exported` is of a module that holds `model` under that name, and takes batches of `size`."""

    def __init__(
        self,
        model: nn.Module,
        exported: torch.export.ExportedProgram,
        size: int,
        signature: Signature,
    ) -> None:
        self.model, self.exported, self.size, self.signature = model, exported, size, signature
        # A module that is used twice has two names. Posteriors go by the first; export may not.
        first = {module: name for name, module in model.named_modules()}
        self.names = {name: first[m] for name, m in model.named_modules(remove_duplicate=False)}
        self.targets = {spec.arg.name: spec.target for spec in exported.graph_signature.input_specs}
        self.tape = Tape(signature.net_shape)
        self.module_outputs: dict[str, int] = {}  # the last value that each module made

    def program(self, input_shapes: list[Shape]) -> Program:
        graph, ends = self.exported.graph.nodes, self.exported.graph_signature
        state = {**self.exported.state_dict, **self.exported.constants}
        known: dict[Any, Any] = {name: state[key] for name, key in self.targets.items() if key}
        known |= zip(ends.user_inputs, self._inputs(input_shapes), strict=True)
        wanted = {node for node in graph if node.name in ends.user_outputs}
        for node in reversed(graph):
            if node in wanted:
                wanted.update(node.all_input_nodes)
        for node in graph:
            if node in wanted and node.name not in known:
                arguments = fx.node.map_arg((node.args, node.kwargs), lambda n: known[n.name])
                known[node.name] = self._visit(node, *arguments)
        results = [known[name] for name in ends.user_outputs]
        if not results or not all(isinstance(x, Traced) for x in results):
            raise NoGraph("The model must return tensors, each of which depends on its input")
        first, *others = (x.arranged() for x in results)
        for x in others:
            self.tape.emit(ops.Output(x.shape), x.value)
        nodes = self.tape.nodes
        if (value := first.read()) != len(nodes):
            nodes.append(Node(ops.Reshape(canonical(first.shape)), (value,)))
        return Program(self.signature, tuple(nodes), first.shape)

    def _inputs(self, shapes: list[Shape]) -> list[Traced]:
        values = [0, *(self.tape.emit(ops.Input(shape)) for shape in shapes[1:])]
        if self.signature.pixels:
            values[0] = self.tape.emit(
                ops.Affine(*np.array(self.signature.scaling, np.float32).T.copy()), 0
            )
        return list(map(self.tape.traced, values, shapes))

    def _visit(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        operands = [
            x for a in (*args, *kwargs.values()) for x in (a if isinstance(a, list) else [a])
        ]
        if node.op == "call_function" and not any(isinstance(x, Traced) for x in operands):
            return node.target(*args, **kwargs)  # type: ignore[operator]
        stack = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        path = self.names.get(_inner(["", *stack][-1]), "")
        try:
            if node.target is not operator.getitem:
                result = self._call(node, args, kwargs)
            elif isinstance(args[0], list):
                result = args[0][args[1]]
            else:
                require(args[1] == 0, "only its first result can be used")
                result = args[0]
        except BcdlError as error:
            name = _name(node.all_input_nodes[0] if node.target is operator.getitem else node)
            raise NoGraph(
                f"Cannot compress {name} in {place(self.model, path)}: {error}"
            ) from error
        if isinstance(result, Traced):
            self.module_outputs[path] = result.value
        return result

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Traced | list[Traced]:
        name = _name(node)
        require(name in RULES and str(node.target).startswith(("aten.", "bcdl.")), UNKNOWN_OP)
        given = default_arguments(node.target)
        given |= dict(zip(given, args, strict=False)) | kwargs
        results = (
            node.meta["val"] if isinstance(node.meta["val"], tuple | list) else [node.meta["val"]]
        )
        require(results[0].shape[:1] == (self.size,), "it moves numbers between examples")
        rearranges = name in ("view", "unsqueeze", "permute", "clone")  # as before a cast
        require(results[0].is_floating_point() or rearranges, "its result is not a float")
        weight = node.all_input_nodes[1].name if len(node.all_input_nodes) > 1 else ""
        origin = _inner(self.targets.get(weight) or node.name).removesuffix("weight").rstrip(".")
        shapes = [tuple(result.shape[1:]) for result in results]
        return RULES[name](Call(name, given, shapes, self.names.get(origin, origin)))


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).split(".")[0]


def _inner(path: str) -> str:
    return "" if path == "model" else path.removeprefix("model.")

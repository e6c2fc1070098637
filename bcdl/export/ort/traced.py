"""A torch module as an ONNX graph that takes the tensors of its state dict as further inputs."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from onnx import ModelProto
from onnxscript import ir, optimizer
from torch import Tensor, nn

from bcdl.capture.calls import Inputs, call, map_tensors, tensors_in
from bcdl.errors import BcdlError
from bcdl.export.ort.fusions import fuse
from bcdl.export.ort.graphs import HELD, parts

OPSET = 23  # the first with Attention


def traced(module: nn.Module, example: Inputs, name: str) -> ModelProto:
    """The batch is free, and so is a length, if the module lets it be. An image's sides are not.
    `name` is for an output that has none."""
    # torch takes a size of 1 for fixed.
    tensors = [x.clone() if len(x) > 1 else torch.cat([x, x]) for x in tensors_in(example)]
    flat, auto = _Flat(module, example).eval(), torch.export.Dim.AUTO
    free = [dict.fromkeys(range(x.dim() if x.dim() < 4 else 1), auto) for x in tensors]
    try:
        with _quietly(), torch.no_grad():
            outputs = [key or name for key in flat.outputs(tensors)]
            program = torch.onnx.export(
                flat,
                (tensors,),  # torch 2.9 misnames the guards of *args
                dynamo=True,
                dynamic_shapes=(free,),
                opset_version=OPSET,
                optimize=False,
                verbose=False,
                input_names=list(
                    _named(example if isinstance(example, dict) else {"input": example})
                ),
                output_names=outputs,
            )
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise BcdlError(
            f"runtime=onnx needs a model that torch can export, and torch says: {cause} "
            "Leave runtime out, and run the file in the model's own class."
        ) from error
    assert program
    graph = program.model.graph
    # As inputs, the weights are safe from being folded into something else.
    for key in module.state_dict():
        if (value := graph.initializers.pop(f"module.{key}", None)) is not None:
            value.const_value, value.name = None, HELD + key
            graph.inputs.append(value)
    with _quietly():
        model = ir.to_proto(optimizer.optimize(program.model))
    fuse(model)
    sides = [side.dim_param for side in model.graph.input[0].type.tensor_type.shape.dim]
    names = dict(zip(sides, ["batch", "length"][: 1 + (len(sides) == 2)], strict=False))
    for part in parts(model):
        if side := getattr(part, "dim_param", ""):
            part.dim_param = names.get(side, side)
        # These hold the paths of source files.
        for field in {"metadata_props", "doc_string"} & set(part.DESCRIPTOR.fields_by_name):
            part.ClearField(field)
    return model


class _Flat(nn.Module):
    """Takes and gives tensors alone. The example's other arguments are built in."""

    def __init__(self, module: nn.Module, example: Inputs) -> None:
        super().__init__()
        self.module = module
        self.filled = lambda tensors: map_tensors(lambda _: next(tensors), example)

    def outputs(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        """The floats, by their keys. Without keys the first has no name, and the rest a number."""
        given = call(self.module, self.filled(iter(tensors)))
        if isinstance(given, Mapping):  # some hand back their dict of inputs, with more in it
            named = _named(given).items()
            fresh = {key: x for key, x in named if not any(x is old for old in tensors)}
            return {key: x for key, x in fresh.items() if x.is_floating_point()}
        floats = (x for x in tensors_in(given) if x.is_floating_point())
        return {f"output_{n}" if n > 1 else "": x for n, x in enumerate(floats, 1)}

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.outputs(tensors).values())


def _named(values: Mapping[str, Any]) -> dict[str, Tensor]:
    return {
        f"{key}_{number}" if number > 1 else str(key): tensor
        for key, value in values.items()
        for number, tensor in enumerate(tensors_in(value), 1)
    }


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """torch's exporter warns of much that is of no use here, and prints the graph when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)

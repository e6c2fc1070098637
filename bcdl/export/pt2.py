"""A program as a `torch.export` archive, which loads with torch alone."""

import io
from pathlib import Path

import torch

from bcdl.capture.calls import as_array, tensors_in
from bcdl.capture.module import ProgramModule
from bcdl.export.checks import checked
from bcdl.export.footprint import Footprint, metadata, write_for_runtime
from bcdl.graph.program import Program
from bcdl.graph.weights import Array
from bcdl.torch_internals import drop_guards


def write(program: Program, folder: Path, allow_worse: bool = False) -> Footprint:
    """Writes `model.pt2`, for any batch size."""
    module = ProgramModule(program).eval()
    for op in module.nodes:  # as parameters, torch 2.9 would load them asking for gradients
        for name, parameter in list(op.named_parameters()):
            delattr(op, name)
            op.register_buffer(name, parameter.detach())
    # A batch of 1 would be taken as fixed.
    examples = tuple(torch.zeros(2, *shape) for shape in program.input_shapes)
    sizes = torch.export.ShapesCollection()
    for example in examples:
        sizes[example] = {0: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(module, examples, dynamic_shapes=sizes)
    drop_guards(exported)
    for node in exported.graph.nodes:  # it names the folders that bcdl and torch lie in
        node.meta.pop("stack_trace", None)
    archive = io.BytesIO()
    torch.export.save(exported, archive, extra_files=metadata(program))
    content = archive.getvalue()

    def run(batches: list[Array]) -> list[Array]:
        outputs = torch.export.load(io.BytesIO(content)).module()(*map(torch.from_numpy, batches))
        return list(map(as_array, tensors_in(outputs)))

    check = checked(program, "archive, loaded by torch,", run, allow_worse)
    return write_for_runtime(program, folder / "model.pt2", content, check)

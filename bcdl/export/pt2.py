"""A program as a `torch.export` archive, which loads with torch alone."""

import io
import json
from pathlib import Path

import torch

from bcdl.capture.module import ProgramModule
from bcdl.export.footprint import Footprint, write_for_runtime
from bcdl.graph.program import Program


def write(program: Program, folder: Path) -> Footprint:
    """Writes `model.pt2`, for any batch size."""
    module = ProgramModule(program).eval()
    for node in module.nodes:  # as parameters, torch 2.9 would load them asking for gradients
        for name, parameter in list(node.named_parameters()):
            delattr(node, name)
            node.register_buffer(name, parameter.detach())
    example = torch.zeros(2, *program.signature.shape)  # a batch of 1 would be taken as fixed
    exported = torch.export.export(
        module, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    archive = io.BytesIO()
    names = {"class_names": json.dumps(program.output_names)}
    torch.export.save(exported, archive, extra_files=names)
    return write_for_runtime(program, folder / "model.pt2", archive.getvalue())

"""A weights-only file as a state dict that loads without bcdl."""

from pathlib import Path

import torch
from safetensors.torch import load, save

from bcdl.capture.state import tensors_of
from bcdl.codec.state import State
from bcdl.codec.widths import at_full_width
from bcdl.errors import require
from bcdl.export.footprint import Footprint, write_files


def write(state: State, folder: Path) -> Footprint:
    """Writes `model.safetensors`. The format has no ties, so a tied tensor stands under each of
    its names, which lets `load_state_dict` take it strictly."""
    state = at_full_width(state)
    tensors = {
        name: tensor.contiguous().clone() if number else tensor.contiguous()
        for entry, tensor in tensors_of(state)
        for number, name in enumerate(entry.names)
    }
    content = save(tensors, {"format": "pt"})
    read = load(content)
    for name, tensor in tensors.items():
        same = (tensor.dtype, tensor.shape) == (read[name].dtype, read[name].shape)
        require(
            same and torch.equal(*(x.view(-1).view(torch.uint8) for x in (tensor, read[name]))),
            f"safetensors changed the tensor {name}, so nothing was written. Upgrade safetensors.",
        )
    return Footprint(
        write_files(folder, {"model.safetensors": content}),
        flash=len(content),
        ram=sum(entry.nbytes for entry in state.entries),
        note="Flash is the file's length. RAM counts the tensors, but no activations.",
        check=f"Read back, each of its {len(read):,} tensors has the bits that the file gives.",
    )

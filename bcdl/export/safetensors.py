"""A weights-only file as a state dict that loads without bcdl."""

from pathlib import Path

from safetensors.torch import save

from bcdl.capture.state import tensors_of
from bcdl.codec.state import State
from bcdl.export.footprint import Footprint, write_files


def write(state: State, folder: Path) -> Footprint:
    """Writes `model.safetensors`. The format has no ties, so a tied tensor stands under each of
    its names, which lets `load_state_dict` take it strictly."""
    tensors = {
        name: tensor.contiguous().clone() if number else tensor.contiguous()
        for entry, tensor in tensors_of(state)
        for number, name in enumerate(entry.names)
    }
    content = save(tensors, {"format": "pt"})
    return Footprint(
        write_files(folder, {"model.safetensors": content}),
        flash=len(content),
        ram=sum(entry.nbytes for entry in state.entries),
        note="Flash is the file's length. RAM counts the tensors, but no activations.",
    )

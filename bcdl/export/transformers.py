"""A file that carries its config, as a model of transformers or as such a model's folder."""

import json
from pathlib import Path
from statistics import mode
from tempfile import TemporaryDirectory
from typing import Any

import torch

from bcdl.capture.loading import load_into
from bcdl.codec.state import State
from bcdl.codec.widths import at_full_width
from bcdl.errors import require
from bcdl.export.footprint import Footprint, write_files
from bcdl.nets.hub import require_transformers
from bcdl.nets.hub.folder import folder_of

WEIGHTS = "model.safetensors"


def file_names(state: State) -> list[str]:
    return [WEIGHTS, *folder_of(state.attachments)]


def model_of(state: State) -> Any:
    dtype = getattr(torch, mode(layer.weight.dtype for layer in state.layers.values()))
    model = _stored(state).built(state.attachments, dtype)
    load_into(state, model)
    return model.eval()


def processor_of(state: State) -> Any:
    stored = _stored(state)
    kind = stored.class_of(stored.configured(json.loads(state.attachments[stored.CONFIG])))
    with TemporaryDirectory() as folder:
        write_files(Path(folder), folder_of(state.attachments))
        return stored.processor_at(folder, kind.main_input_name)


def write(state: State, folder: Path) -> Footprint:
    """Writes what `save_pretrained` does, with the tokenizer or processor. A config has one width
    for all layers, so removed units come back as zeros."""
    state = at_full_width(state)
    stored, model = _stored(state), model_of(state)
    if model.can_generate():  # the file's own follow, which saving may refuse
        model.generation_config = type(model.generation_config)()
    with stored.quietly():
        model.save_pretrained(folder, max_shard_size=1 << 62)
        others = folder_of(state.attachments)
        del others[stored.CONFIG]
        files = [folder / WEIGHTS, folder / stored.CONFIG, *write_files(folder, others)]
        read = type(model).from_pretrained(folder, dtype=model.dtype).state_dict()
    for name, tensor in model.state_dict().items():
        require(
            name in read and torch.equal(read[name].to(tensor.dtype), tensor),
            f"from_pretrained changed the tensor {name}, so nothing was written. Upgrade "
            "transformers, or use to_torch.",
        )
    return Footprint(
        files,
        flash=sum(file.stat().st_size for file in files),
        ram=sum(entry.nbytes for entry in state.entries),
        note="Flash is the files' length. RAM counts the tensors, but no activations.",
        check=f"Opened by from_pretrained, each of its {len(read):,} tensors is the file's.",
    )


def _stored(state: State) -> Any:
    require(
        "config.json" in state.attachments,
        "This file holds weights but no config, so it runs in the model's own class: call "
        "bcdl.load(FILE).load_into(model), or export it with format=safetensors. A file that is "
        "made with net=hub, or with processor=, builds its own model.",
    )
    require_transformers("A file made with net=hub")
    from bcdl.nets.hub import stored

    return stored

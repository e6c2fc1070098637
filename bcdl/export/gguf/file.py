"""Writes model.gguf, a tensor at a time, and reads it back."""

import json
import zlib
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from bcdl.codec.state import Entry, State, array_of
from bcdl.errors import BcdlError, require
from bcdl.export.footprint import Footprint
from bcdl.export.gguf.architecture import Architecture
from bcdl.export.gguf.blocks import BLOCK, kind_of, packed
from bcdl.export.gguf.vocabulary import Vocabulary
from bcdl.graph.weights import Array, Weights
from bcdl.progress import progress


class Description(NamedTuple):
    architecture: Architecture
    vocabulary: Vocabulary
    names: dict[Entry, str]

    @classmethod
    def of(cls, state: State) -> "Description":
        """It reads no weight, so it refuses a model before the work on it starts."""
        require(
            "config.json" in state.attachments,
            "GGUF needs the model's config and tokenizer. Compress it with runtime=gguf and "
            "net=hub, or in Python with processor=tokenizer.",
        )
        try:
            config = json.loads(state.attachments["config.json"])
            architecture = Architecture.of(config)
            vocabulary = Vocabulary.of(state.attachments, config)
            self = cls(architecture, vocabulary, architecture.names(state.entries))
            self.writer(None)
        except BcdlError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise BcdlError(f"The model's config or tokenizer is damaged: {error!r}.") from error
        for name, layer in state.layers.items():
            shape = layer.weights.shape
            require(
                len(shape) == 2 and not shape[1] % BLOCK,
                f"{name} has the shape {shape}, and llama.cpp takes rows in blocks of {BLOCK}.",
            )
        return self

    def writer(self, path: Path | None) -> gguf.GGUFWriter:
        writer = gguf.GGUFWriter(path, self.architecture.name)
        self.architecture.add_to(writer)
        self.vocabulary.add_to(writer)
        return writer


def write(state: State, folder: Path) -> Footprint:
    description, path = Description.of(state), folder / "model.gguf"
    architecture, names, writer = (
        description.architecture,
        description.names,
        description.writer(path),
    )
    layers = {names[layer.weight]: layer.weights for layer in state.layers.values()}
    vectors = {names[x]: array_of(x, held).astype(np.float32) for x, held in state.exact.items()}
    vectors |= {names[x.bias]: x.weights.bias for x in state.layers.values() if x.bias}
    tensors: dict[str, Weights | Array] = layers | vectors | architecture.constants()

    kinds = {name: kind_of(weights) for name, weights in layers.items()}
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{min(kinds.values())}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType[kinds.get(name, "F32")]
        block, nbytes = gguf.GGML_QUANT_SIZES[kind]
        size = tensor.size // block * nbytes
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, kind)

    sums = {}
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name in progress(tensors, "Writing", unit="tensor"):
            tensor = tensors[name]
            stored, real = packed(tensor) if isinstance(tensor, Weights) else (tensor, tensor)
            writer.write_tensor_data(architecture.ordered(name, stored))
            sums[name] = _checksum(architecture.ordered(name, real))
    finally:
        writer.close()
    read = gguf.GGUFReader(path).tensors
    require(
        sums == {x.name: _checksum(gguf.dequantize(x.data, x.tensor_type)) for x in read},
        "The gguf package reads other weights than were written. Upgrade it.",
    )
    return Footprint(
        [path],
        flash=path.stat().st_size,
        ram=sum(int(tensor.n_bytes) for tensor in read),
        note="Flash is the file's length. RAM counts the tensors, but no cache of keys and values.",
        check=f"Read back, each of its {len(read):,} tensors has the very numbers that the file "
        "gives. Chat with it by giving its path to llama-cli -m.",
    )


def _checksum(numbers: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(numbers, np.float32).data)

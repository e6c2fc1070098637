"""`bcdl export`: a `.bcdl` file as ONNX, C, a torch program, safetensors or a model's folder."""

import shutil
from collections.abc import Callable
from functools import partial
from importlib import import_module

from bcdl.errors import printable, require
from bcdl.export.c.rendering import check_names
from bcdl.export.footprint import Footprint
from bcdl.export.gguf import require_gguf
from bcdl.export.integer import SHARED_FILES, file_names
from bcdl.export.integer.lowering import require_one_input
from bcdl.export.ort import require_onnx
from bcdl.model import CompressedModel, require_fit_to_export
from bcdl.nets.hub import require_transformers
from bcdl.runs.config.schema import Config
from bcdl.runs.store.folders import check_room, existing, output_folder
from bcdl.runs.store.replacing import drafted
from bcdl.runs.store.sources import open_model
from bcdl.runs.terminal import percent, print_table, shown

_FORMATS = {
    "onnx": ("bcdl.export.onnx", ["{}.onnx"]),
    "c": ("bcdl.export.c", ["{}.c", "{}.h"]),
    "torch": ("bcdl.export.pt2", ["{}.pt2"]),
    "safetensors": ("bcdl.export.safetensors", ["{}.safetensors"]),
    "transformers": ("bcdl.export.transformers", []),
    "gguf": ("bcdl.export.gguf.file", ["{}.gguf"]),
}
_INTEGER_ONNX = "bcdl.export.ort.stored"
_ONLY_FOR_C = {"prefix": "names C symbols", "name": "names C files", "integer": "is a kind of C"}

Errors = dict[str, list[float]]


def main(config: Config) -> None:
    model = open_model(config.file)
    _check(config)
    require_fit_to_export(model, config.allow_worse)
    names = [name.format(config.name) for name in _FORMATS[config.format][1]]
    names = list(file_names(config.name)) if config.integer else names
    if config.format == "transformers":
        names = import_module(_FORMATS[config.format][0]).file_names(model.state)
    elif _in_integers(model, config):
        names = import_module(_INTEGER_ONNX).file_names(model.stored)
    with (
        output_folder(config.out, "export") as folder,
        drafted(folder, f"{config.format}_export") as draft,
    ):
        check_room(existing(folder, names), config)
        if config.format == "c":
            check_names(config.prefix, config.name, folder)
        write, errors = _writer(model, config)
        options = {"prefix": config.prefix, "name": config.name} if config.format == "c" else {}
        for path in existing(folder, SHARED_FILES if config.integer else ()):
            shutil.copy2(path, draft)
        footprint = write(draft, **options)
    for path in footprint.files:
        print(f"Wrote {shown(folder / path.relative_to(draft))}")
    sizes = {".bcdl file": model.nbytes, "flash": footprint.flash, "peak RAM": footprint.ram}
    print()
    print_table(["", "bytes"], ([name, f"{size:,}"] for name, size in sizes.items()))
    if footprint.instructions:
        print()
        counts = ([core, f"{float(f'{n:.2g}'):,.0f}"] for core, n in footprint.instructions)
        print_table(["", "instructions"], counts)
    print(f"\n{footprint.note}\n")
    print(model.check or "The file is of an older format, which holds no check against its model.")
    print(printable(footprint.check))
    if errors:
        print()
        rows = ([name, *map(percent, row)] for name, row in errors.items())
        print_table(["", "val error", "test error"], rows)


def _check(config: Config) -> None:
    if config.format == "onnx":
        require_onnx("format=onnx")
    if config.format == "transformers":
        require_transformers("format=transformers")
    if config.format == "gguf":
        require_gguf("format=gguf")
    for key, what in _ONLY_FOR_C.items():
        unset = getattr(config, key) == getattr(Config, key)
        require(unset or config.format == "c", f"{key} {what}, so it needs format=c.")
    require(config.integer or not config.optimize, "optimize needs format=c integer=true.")
    require(
        config.integer or not (config.data or config.task),
        "Only integer C is measured on data. Add format=c integer=true, or leave the data out.",
    )


def _in_integers(model: CompressedModel, config: Config) -> bool:
    return config.format == "onnx" and (model.weights_only or model.runtime == "onnx")


def _writer(model: CompressedModel, config: Config) -> tuple[Callable[..., Footprint], Errors]:
    if config.integer:
        require_one_input(model.program)
        from bcdl.runs.commands.firmware import measured  # data sets need torch

        firmware, errors = measured(model, config)
        return firmware.write, errors
    if _in_integers(model, config):
        return partial(import_module(_INTEGER_ONNX).write, model.stored), {}
    write = import_module(_FORMATS[config.format][0]).write
    if config.format in ("safetensors", "transformers", "gguf"):
        return partial(write, model.state), {}
    return partial(write, model.program, allow_worse=config.allow_worse), {}

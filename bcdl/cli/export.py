"""`bcdl export`: a `.bcdl` file as ONNX, C, a torch program or safetensors."""

from importlib import import_module
from importlib.util import find_spec

from bcdl.errors import require
from bcdl.runs.files import open_model
from bcdl.runs.folders import existing, output_folder, refuse_to_overwrite
from bcdl.runs.replacing import drafted
from bcdl.runs.schema import Config
from bcdl.runs.terminal import print_table, shown

_FORMATS = {
    "onnx": ("bcdl.export.onnx", ["model.onnx"]),
    "c": ("bcdl.export.c", ["model.c", "model.h"]),
    "torch": ("bcdl.export.pt2", ["model.pt2"]),
    "safetensors": ("bcdl.export.safetensors", ["model.safetensors"]),
}


def main(config: Config) -> None:
    model = open_model(config.file)
    require(
        config.format != "onnx" or find_spec("onnx"),
        "format=onnx needs the onnx package. Run: pip install 'bcdl[onnx]'",
    )
    options = {} if config.prefix == Config.prefix else {"prefix": config.prefix}
    require(config.format == "c" or not options, "prefix names C symbols, so it needs format=c.")
    content = model.state if config.format == "safetensors" else model.program
    writer, names = _FORMATS[config.format]
    with (
        output_folder(config.out, "export") as folder,
        drafted(folder, f"{config.format}_export") as draft,
    ):
        refuse_to_overwrite(existing(folder, names), config.overwrite)
        footprint = import_module(writer).write(content, draft, **options)
    for path in footprint.files:
        print(f"Wrote {shown(folder / path.name)}")
    sizes = {".bcdl file": model.nbytes, "flash": footprint.flash, "peak RAM": footprint.ram}
    print()
    print_table(["", "bytes"], ([name, f"{size:,}"] for name, size in sizes.items()))
    print(f"\n{footprint.note}")

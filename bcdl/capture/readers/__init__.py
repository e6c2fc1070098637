"""Models from other tools' files, each read by its format's own library."""

from importlib import import_module
from os import PathLike
from pathlib import Path

from bcdl.capture.readers.graph import ReadModel
from bcdl.errors import BcdlError, require
from bcdl.foreign import READERS


def read_model(path: str | PathLike[str]) -> ReadModel:
    """A `.tflite` or `.onnx` file as a torch module, in evaluation mode.

    It takes and gives batches of real values in the file's own layout, even if the file is
    quantised. Each op is compared with the format's own runtime, and one that is lacking or
    differs is refused by name. Needs the extra `tflite` or `onnx`.
    """
    path = Path(path).expanduser()
    kind = READERS.get(path.suffix.lower())
    require(kind, f"read_model takes a .tflite or .onnx file, not {path}.")
    require(path.is_file(), f"There is no file {path}.")
    try:
        reader = import_module(f"{__name__}.{kind}")
    except ImportError as error:
        raise BcdlError(f"{path} needs {error.name}. Run: pip install 'bcdl[{kind}]'") from error
    try:
        return ReadModel(reader.File(path)).eval()
    except Exception as error:  # on a damaged file these libraries can raise nearly anything
        cause = error if isinstance(error, BcdlError) else f"Its library says: {error}"
        raise BcdlError(f"Cannot read {path} as {kind}. {cause}") from error

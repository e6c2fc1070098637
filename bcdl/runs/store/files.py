"""The `file` key, which eval, predict and export share."""

from pathlib import Path

from bcdl.errors import require
from bcdl.model import CompressedModel, load
from bcdl.runs.store.replacing import settle
from bcdl.runs.terminal import shortened, shown


def open_model(file: str | None) -> CompressedModel:
    require(file, "Name the model, as in file=model.bcdl. `bcdl compress` writes one.")
    path = Path(str(file))
    settle(path.parent)
    inside = path / "model.bcdl"
    remedy = f"Use file={shown(inside)}." if inside.is_file() else "`bcdl compress` writes one."
    require(path.is_file(), f"There is no .bcdl file at {shown(path)}. {remedy}")
    return load(shortened(path))

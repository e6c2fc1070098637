"""The `file` key: a `.bcdl` file, the job that made it, and so the data that it is measured on."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import yaml

from bcdl.errors import BcdlError, require
from bcdl.model import CompressedModel, load
from bcdl.runs.config.configs import read_config
from bcdl.runs.config.schema import CONF, Config
from bcdl.runs.store.records import CompressRecord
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


def maker_of(file: Path) -> Path | None:
    """The config of the job that wrote `file`, if the file still lies in that job's folder."""
    with suppress(BcdlError, OSError):
        made = CompressRecord.read(file.with_name("compress.json"))
        sizes = {made.bytes, *(stage.bytes for stage in made.stages if not stage.estimate)}
        prefix = "compress." if file.with_name("compress.job.json").exists() else ""
        stored = file.with_name(f"{prefix}config.yaml")
        # Naming a file must run no code, as another `_target_` than bcdl's own could.
        if file.stat().st_size in sizes and data_name(read_config(stored)):
            return stored
    return None


def data_name(config: Config) -> str | None:
    """The choice of `data` that the config's keys came from, if it is one of bcdl's own."""
    known = {yaml.safe_load(p.read_bytes())["_target_"]: p.stem for p in CONF.glob("data/*.yaml")}
    return known.get(str(config.data.get("_target_")))


def with_data_of_file(config: Config) -> Config:
    """The config with data for its `file`: the user's choice, or else that of the job that made
    the file, under any `data.*` keys that were given. With neither, it asks."""
    if "_target_" in config.data:
        return config
    maker = maker_of(Path(str(config.file)))
    if maker is None:
        raise BcdlError(
            f"{shown(str(config.file))} is not in the folder of the job that made it, so its data "
            "is unknown. Name the data, as in data=npz data.path=FILE, or data=mnist."
        )
    made = read_config(maker)
    print(f"Data: as in {shown(maker)}")
    task = config.task or made.task
    return replace(config, data=made.data | config.data, task=task, version=made.version)

"""What a job starts from, be it a run, a file or weights, and the keys that it inherits."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import yaml

from bcdl.errors import BcdlError, require
from bcdl.foreign import READERS
from bcdl.model import CompressedModel, load
from bcdl.runs.config.configs import read_config
from bcdl.runs.config.line import key_of
from bcdl.runs.config.schema import CONF, FROM_FILE, GROUPS, Config, Group
from bcdl.runs.store.folders import OUTPUTS
from bcdl.runs.store.records import CompressRecord, JobRecord
from bcdl.runs.store.replacing import final_place, settle, settle_below
from bcdl.runs.terminal import command_line, shortened, shown


def inherited(config: Config, record: JobRecord, folder: Path) -> Config:
    """The config of a job in `folder`, with what its source brings. `record` notes the source."""
    if config.file:
        open_model(config.file)  # what is wrong with the file comes first
        config = with_data_of_file(config)
        record.choices.update(model=None, net=None)
        record.choices["data"] = record.choices["data"] or _data_name(config)
    elif config.from_hub:
        require(record.command == "compress", "net=hub is trained already. Use `bcdl compress`.")
        record.choices.update(model=None)
    elif record.command == "compress" and config.init and "init" in map(key_of, record.overrides):
        require(not config.run, "Give run or init, not both.")
        record.choices.update(model=None)
    elif record.command in ("compress", "eval"):
        config = _with_run(config, record, folder)
    if config.init and Path(config.init).suffix.lower() in READERS:
        typed = (key_of(override).split(".")[0] for override in record.overrides)
        require("net" not in typed, "A TFLite or ONNX file brings its own net. Leave net out.")
        config = replace(config, net={"_target_": FROM_FILE, "source": config.init})
        record.choices["net"] = Path(config.net["source"]).stem
    return _with_weights(config)


def trained_run(path: str | Path, key: str) -> Path:
    """The folder that `key` names, once it is known to hold a finished training."""
    folder = Path(path).resolve()
    named = f"{key}={shown(folder)}"
    require(folder.is_dir(), f"{named} is no folder. Give the one that `bcdl train` printed.")
    settle(folder)
    if all((folder / name).exists() for name in ("config.yaml", "checkpoint.pt", "train.json")):
        return folder
    if (folder / "job.json").exists():
        record = JobRecord.read(folder / "job.json")
        require(
            record.status == "finished" or record.command not in ("train", "run"),
            f"{named} has not finished training. "
            f"To finish it: {command_line(record.command, resume=folder)}",
        )
    raise BcdlError(
        f"{named} holds no trained run. Give the folder of a `train` or `run` job, which has "
        "config.yaml, checkpoint.pt and train.json. In a sweep, that is one of the numbered ones."
    )


def newest_run() -> Path:
    """The trained run under ./outputs that finished last."""
    finished = []
    settle_below(OUTPUTS)
    for path in OUTPUTS.rglob("train.json"):
        with suppress(BcdlError, OSError):  # a teacher has no record, and a damaged run no claim
            record = JobRecord.read(path.with_name("job.json"))
            if record.status in ("finished", "worse") and final_place(path) == path:
                finished.append((record.ended or record.started, trained_run(path.parent, "run")))
    require(
        finished, "There is no finished run under ./outputs. Run `bcdl train`, or give run=DIR."
    )
    return max(finished)[1]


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
        if file.stat().st_size in sizes and _data_name(read_config(stored)):
            return stored
    return None


def _data_name(config: Config) -> str | None:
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


def _with_run(config: Config, record: JobRecord, folder: Path) -> Config:
    """The run's own groups and seed, but for what the command line changes."""
    typed = [key_of(override).split(".") for override in record.overrides]
    require(
        all(key[0] != "net" for key in typed),
        "A run brings its own net. To compress weights from elsewhere, add init=FILE.",
    )
    run = trained_run(config.run, "run") if config.run else newest_run()
    print(f"Run: {shown(run)}{'' if config.run else ' (the newest that finished)'}")
    stored = read_config(run / "config.yaml")
    record.run = os.path.relpath(run, folder) if run.drive == folder.drive else str(run)
    choices = JobRecord.read(run / "job.json").choices if (run / "job.json").exists() else {}

    def merged(group: str, kept: Group, given: Group) -> Group:
        changed = [key[1] for key in typed if key[0] == group and key[1:]]
        return given if [group] in typed else kept | {k: given[k] for k in changed if k in given}

    for group in GROUPS:
        if [group] not in typed:
            record.choices[group] = choices.get(group)
    return replace(
        config,
        run=str(run),
        model=stored.model,
        net=stored.net,
        train=stored.train,
        init=None,
        pixels=config.pixels or stored.pixels,
        task=config.task if ["task"] in typed else stored.task,
        version=stored.version,
        data=merged("data", stored.data, config.data),
        augment=merged("augment", stored.augment, config.augment),
        seed=config.seed if ["seed"] in typed else stored.seed,
    )


def _with_weights(config: Config) -> Config:
    """Trained weights go on with the scaling, features and splits that they were trained with.
    The config says so from the start, as it must rebuild the net without them."""
    init, teacher = map(_stored, (config.init, config.teacher.run))
    data = dict(config.data)
    older = [source.data["_target_"] for source in (init, teacher) if source.data.get("legacy")]
    if data.get("_target_") in older:
        data["legacy"] = True
    if config.init and data.get("standardise", False) is None:
        data["standardise"] = init.data.get("standardise", False)
    return replace(config, data=data, pixels=config.pixels or init.pixels)


def _stored(source: str | None) -> Config:
    path = Path(str(source), "config.yaml")
    return read_config(path) if source and path.is_file() else Config()

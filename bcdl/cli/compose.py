"""From a command line to a checked `Config`, through Hydra."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hydra import version
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bcdl.cli.arguments import check_key, for_hydra
from bcdl.cli.hydra_internals import Hydra, create_config_search_path
from bcdl.cli.user_yaml import UserYaml
from bcdl.errors import BcdlError, require, suggest
from bcdl.runs.config.configs import config_from
from bcdl.runs.config.line import Line, key_of
from bcdl.runs.config.schema import CONF, GROUPS, OPTIONAL_GROUPS, PATHS, Config, Teacher
from bcdl.runs.store.records import JobRecord

_LAUNCHERS = ("joblib", "submitit_local", "submitit_slurm")


@contextmanager
def hydra_for(line: Line) -> Iterator[Hydra]:
    """Hydra, looking in conf/ and in the user's folder. Its errors come out as short messages."""
    version.setbase("1.3")
    Plugins.instance().register(UserYaml)
    ConfigStore.instance().store("schema", asdict(Config()))
    search = create_config_search_path(f"yaml://{CONF}")
    if line.config_dir:
        search.prepend("command-line", f"yaml://{line.config_dir}")
    try:
        yield Hydra.create_main_hydra2(line.command, search)
    except (HydraException, OmegaConfBaseException) as error:
        raise BcdlError(_explain(error)) from error
    finally:
        GlobalHydra.instance().clear()


def hydra_overrides(line: Line) -> list[str]:
    """Values are forced in, and `checked` judges their names after, so `+` changes nothing."""
    overrides = []
    for typed in line.overrides:
        key, override = key_of(typed), for_hydra(line, typed)
        require(
            key not in ("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir", "hydra.mode"),
            f"bcdl sets {key} itself. Use out=DIR for the folder, and -m for a sweep.",
        )
        group, folder = key.partition("@")[0], line.config_dir
        own_group = folder and group not in GROUPS and Path(folder, group).is_dir()
        if key.startswith(("hydra.", "hydra/")) or own_group:
            overrides.append(override)
            continue
        check_key(line.command, key.rpartition("@")[2])
        if "@" in key or typed.startswith("~"):
            overrides.append(override)
        elif key == "unfamiliar":  # data's choices bring other keys along, so Hydra may not choose
            overrides.append(override.lstrip("+").replace(key, f"++{key}.name", 1))
        else:
            overrides.append(("" if key in GROUPS else "++") + override.lstrip("+"))
    return overrides


def compose(hydra: Hydra, line: Line, overrides: list[str], mode: RunMode) -> DictConfig:
    try:
        return hydra.compose_config(line.config_name or line.command, overrides, mode)
    except BcdlError:
        raise
    except ValueError as error:  # Hydra's answer to model=null, or to a malformed defaults list
        raise BcdlError(f"{error}. Choose each group by a name, as in model=none.") from error


def config(line: Line) -> Config:
    return request(line)[0]


def request(line: Line) -> tuple[Config, JobRecord]:
    with hydra_for(line) as hydra:
        composed = compose(hydra, line, hydra_overrides(line), RunMode.RUN)
        return request_from(line, composed, composed.hydra)


def request_from(line: Line, composed: DictConfig, hydra: Any) -> tuple[Config, JobRecord]:
    """`hydra` is the node of that name, which a sweep's job gets apart from its config."""
    own = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
    try:
        values: Any = OmegaConf.to_container(own, resolve=True)
    except OmegaConfBaseException as error:
        raise BcdlError(_explain(error)) from error
    for key in PATHS:
        _anchor(values, key, line)
    name = values["net"].get("name") if hydra.runtime.choices.get("net") == "hub" else None
    if name and line.path(str(name)).is_dir():
        _anchor(values, "net.name", line)
    overrides = typed_overrides(hydra)
    typed = [key_of(override) for override in overrides]
    for group in OPTIONAL_GROUPS:  # augment=none also drops the options that an experiment gave
        alone = [key for key in typed if key.partition(".")[0] == group] == [group]
        if alone and "_target_" not in values[group]:
            values[group] = {}
    config = config_from(values)
    teacher = config.teacher
    require(  # not in the schema, as a stored config keeps the defaults of its own release
        teacher.run or teacher.net or teacher.model or teacher.train == Teacher().train,
        "teacher.train needs a net to train. Add +net@teacher.net=lenet5, or another net.",
    )
    choices = {group: hydra.runtime.choices.get(group) for group in GROUPS}
    return config, JobRecord(
        command=line.command, overrides=overrides, choices=choices, config_dir=line.config_dir
    )


def typed_overrides(hydra: Any) -> list[str]:
    overrides: Any = OmegaConf.to_container(hydra.overrides.task)
    return [override.removeprefix("++") for override in overrides]


def _anchor(values: Any, key: str, line: Line) -> None:
    """Makes a path absolute, so that a stored config works from any folder."""
    *parents, name = key.split(".")
    for parent in parents:
        values = values.get(parent) if isinstance(values, dict) else None
    if isinstance(values, dict) and isinstance(values.get(name), str) and values[name] != "???":
        values[name] = os.fspath(line.path(values[name]))


def _explain(error: BaseException) -> str:
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if group == "hydra/launcher" and name in _LAUNCHERS:
            return f"The launcher {name} is not installed. Run: pip install 'bcdl[sweep]'"
        remedy = suggest(name, error.options) if error.options else "Check --config-dir."
        if group == "experiment":
            remedy += f" With --config-dir DIR, your own is DIR/experiment/{name}.yaml."
        return f"There is no {group or 'config'} {name!r}. {remedy}"
    if isinstance(error, OverrideParseException):
        typed = error.override.removeprefix("++")
        return f"Cannot read {typed}. Write a list as [1,2], and put odd text in \"'quotes'\"."
    if swept := re.search(r"(?:Ambiguous value for argument|Sweep parameters) '(.*)'", str(error)):
        typed = swept[1].removeprefix("++")
        return f"{typed} gives several values. Add -m to sweep them, or write a list in brackets."
    if isinstance(error, OmegaConfBaseException):
        return f"{error.full_key or 'The config'}: {str(error).splitlines()[0]}"
    if isinstance(error.__cause__, OmegaConfBaseException) and not str(error):
        return _explain(error.__cause__)
    return " ".join(str(error).split("\n\n")[0].split())

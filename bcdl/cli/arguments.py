"""A command line, split into options and overrides before Hydra sees it."""

import argparse
import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from hydra.core.override_parser.types import Quote, QuotedString

from bcdl.errors import BcdlError, require
from bcdl.runs.config.checks import unknown_key
from bcdl.runs.config.line import Line, key_of
from bcdl.runs.config.schema import JOBS, KEYS, PATHS, Config, Pixels, flatten

_CAN_BE_UNSET = ("init", "teacher.run")  # an experiment may have set these


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BcdlError(f"{message}. Keys are written KEY=VALUE; `{self.prog} --help` lists them.")


def parse(command: str, words: list[str]) -> Line:
    parser = _Parser(prog=f"bcdl {command}", add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("-cd", "--config-dir")
    parser.add_argument("-cn", "--config-name")
    given = parser.parse_intermixed_args(words)
    line = Line(command, given.overrides, given.multirun, bool(given.cfg), None, given.config_name)
    require(command in JOBS or not line.multirun, f"Only {', '.join(JOBS)} sweep. Leave out -m.")
    require(not (line.multirun and line.show_config), "--cfg shows one job. Leave out -m.")
    if given.config_dir:
        line.config_dir = str(line.path(given.config_dir))
        require(Path(line.config_dir).is_dir(), f"--config-dir {given.config_dir} is no folder.")
    for override in line.overrides:
        if "=" not in override and not override.startswith("~"):
            parser.error(f"{override!r} names no key")
    return line


def check_key(command: str, key: str) -> None:
    """Refuses a key that `command` would ignore."""
    top = key.partition(".")[0]
    if top in KEYS[command]:
        return
    owners = [f"bcdl {name}" for name, keys in KEYS.items() if top in keys]
    require(not owners, f"{key} is a key of {' and '.join(owners)}, not of bcdl {command}.")
    nested = flatten(
        {k: v for k, v in asdict(Config(pixels=Pixels())).items() if k in KEYS[command]}
    )
    raise unknown_key(key, dict.fromkeys([*KEYS[command], *nested]))


def for_hydra(line: Line, override: str) -> str:
    """Quotes a path, which Hydra would otherwise read as a number, a list or a mistake."""
    key, (name, equals, text) = key_of(override), override.partition("=")
    if key not in PATHS or not equals:
        return override
    require(text, f"{key}= is empty. Give a path, or leave the key out.")
    single = not line.multirun or key == "out" or os.path.lexists(line.path(text))
    paths = [text] if single else text.split(",")
    unset = "null" if key in _CAN_BE_UNSET else None
    return f"{name}={','.join(path if path == unset else quoted(path) for path in paths)}"


def quoted(text: str) -> str:
    """`text` as an override's value that neither Hydra nor OmegaConf interprets."""
    return QuotedString(re.sub(r"(\\*)\$\{", r"\1\1\\${", text), Quote.single).with_quotes()

"""A `Config` from plain values, and to and from a job's config.yaml."""

import codecs
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from bcdl.errors import BcdlError, require
from bcdl.runs.config.checks import checked, parameters
from bcdl.runs.config.schema import VERSION, Config


@contextmanager
def reading(path: Path, *mistakes: type[Exception]) -> Iterator[str]:
    """The text of a YAML file. An error in parsing it names the file."""
    content = path.read_bytes()
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell's `>`
    invalid: tuple[type[Exception], ...] = (yaml.YAMLError, ValueError, *mistakes)
    try:
        yield content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeError as error:
        raise BcdlError(f"{path} is not Unicode text. Save it as UTF-8.") from error
    except invalid as error:
        raise BcdlError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error


def config_from(values: dict[str, Any]) -> Config:
    return Config(**checked(values, parameters(Config)))


def as_yaml(config: Config, keys: Sequence[str]) -> str:
    """Plain YAML, in which `${` is text: everything is already resolved."""
    values = asdict(config)
    chosen = {key: values[key] for key in keys if key in values}
    return yaml.safe_dump(chosen, sort_keys=False, allow_unicode=True)


def read_config(path: Path) -> Config:
    with reading(path) as text:
        values = yaml.safe_load(text)
    try:
        require(isinstance(values, dict), "It holds no keys.")
        if "version" not in values:  # all that there was in version 1
            values |= {"version": 1, "task": "classification"}
        require(values["version"] in range(1, VERSION + 1), "It comes from a newer bcdl. Upgrade.")
        return config_from(values)
    except BcdlError as error:
        raise BcdlError(f"Cannot use {path}. {error}") from error

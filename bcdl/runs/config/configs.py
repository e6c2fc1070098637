"""A `Config` from plain values, and to and from a job's config.yaml."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from typing import Any

import yaml

from bcdl.errors import BcdlError, require
from bcdl.runs.config.checks import checked, parameters
from bcdl.runs.config.schema import VERSION, Config


def config_from(values: dict[str, Any]) -> Config:
    return Config(**checked(values, parameters(Config)))


def as_yaml(config: Config, keys: Sequence[str]) -> str:
    """Plain YAML, in which `${` is text: everything is already resolved."""
    values = asdict(config)
    chosen = {key: values[key] for key in keys if key in values}
    return yaml.safe_dump(chosen, sort_keys=False, allow_unicode=True)


def read_config(path: Path) -> Config:
    try:
        values = yaml.safe_load(path.read_bytes())
        require(isinstance(values, dict), "It holds no keys.")
        if "version" not in values:  # all that there was in version 1
            values |= {"version": 1, "task": "classification"}
        require(values["version"] in range(1, VERSION + 1), "It comes from a newer bcdl. Upgrade.")
        return config_from(values)
    except (BcdlError, yaml.YAMLError) as error:
        raise BcdlError(f"Cannot use {path}. {error}") from error


def source_hashes(config: Config) -> dict[str, str]:
    """A run stores only the path of a user's net or method, so it notes what the file held."""
    hashes = {}
    for group in ("model", "net"):
        if source := getattr(config, group).get("source"):
            with suppress(OSError):  # importing it says what is wrong
                lines = Path(re.sub(r":\w+$", "", str(source))).read_bytes().splitlines()
                hashes[group] = sha256(b"\n".join(lines)).hexdigest()[:16]
    return hashes


def edited_sources(then: Mapping[str, str], config: Config) -> str:
    """The keys whose files have changed since they had these hashes."""
    now = source_hashes(config)
    return " and ".join(f"{key}.source" for key in now if then.get(key, now[key]) != now[key])

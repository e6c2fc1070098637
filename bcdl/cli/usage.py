"""The text of `--help`. A command's own is the comment that opens its YAML in conf/."""

import json
import textwrap
from dataclasses import asdict
from itertools import takewhile

from bcdl.runs.config.schema import CONF, GROUPS, JOBS, KEYS, Config, flatten

_OVERVIEW = """\
Dropout and Bayesian Compression in PyTorch, down to a real file of a few kilobytes.

Usage: bcdl COMMAND [KEY=VALUE ...]

{commands}

Start with:
  bcdl train model=bayes_compression
  bcdl compress

`bcdl COMMAND --help` gives examples and keys, and `bcdl --version` the version."""

_OPTIONS = """\
Options:
  -m, --multirun      one job for each combination of values, as in seed=0,1,2
  --config-dir DIR    also look for YAML in DIR, as in DIR/experiment/mine.yaml
  --config-name NAME  start from NAME.yaml in place of the command's own
  --cfg job           print the config, with the options of model, net and data, and stop"""


def overview() -> str:
    lines = (f"  {command:<10}{_comment(command)[0]}" for command in KEYS)
    return _OVERVIEW.format(commands="\n".join(lines))


def of(command: str) -> str:
    defaults = asdict(Config())
    lines = []
    for key in KEYS[command]:
        if command == "papers" and key in ("net", "data", "train"):
            text = f"{key}.KEY=VALUE, in place of each recipe's own"
        elif key == "pixels":
            text = "pixels.scale=255  pixels.mean=0  pixels.std=1, if any is given; else -1..1"
        elif key in GROUPS:
            options = sorted(path.stem for path in (CONF / key).glob("*.yaml"))
            text = f"{key}={' | '.join(options) or 'NAME'}"
        else:
            values = flatten({key: defaults[key]}).items()
            text = "  ".join(f"{name}={json.dumps(value)}" for name, value in values)
        lines += textwrap.wrap(
            text.replace('"', ""), 92, initial_indent="  ", subsequent_indent="      "
        )
    return "\n\n".join(
        [
            f"Usage: bcdl {command} [KEY=VALUE ...]",
            "\n".join(_comment(command)),
            "\n".join(["Keys, with their defaults or choices:", *lines]),
            *([_OPTIONS] if command in JOBS else []),
        ]
    )


def _comment(command: str) -> list[str]:
    lines = (CONF / f"{command}.yaml").read_text(encoding="utf-8-sig").splitlines()
    return [line[2:] for line in takewhile(lambda line: line.startswith("#"), lines)]

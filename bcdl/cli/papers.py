"""`bcdl papers`: the paper's experiments, one job after another, and then its tables."""

from dataclasses import replace
from pathlib import Path

from bcdl.cli import compose, launch
from bcdl.errors import WorseError, require
from bcdl.report.louizos import PUBLISHED, print_tables
from bcdl.runs.config.line import Line, key_of
from bcdl.runs.store.folders import output_folder
from bcdl.runs.store.records import CompressRecord, JobRecord
from bcdl.runs.terminal import shown

# These may differ between rows.
_OWN_KEYS = {"experiment", "init", "out", "device", "threads", "allow_worse"}


def main(line: Line) -> None:
    config, records, worse = compose.config(line), {}, []
    shared = [override for override in line.overrides if key_of(override) not in ("nets", "out")]
    with output_folder(config.out, "papers") as home:
        _check_same_keys(home, shared)
        for name in (name for name in PUBLISHED if name.partition("_")[0] in config.nets):
            folder, keys = home / name, [f"experiment={name}", *shared]
            if start := PUBLISHED[name].starts_from:
                keys.append(f"init={home / start}")
            keys.append(f"{'resume' if (folder / 'job.json').exists() else 'out'}={folder}")
            try:
                launch.main(replace(line, command="run", overrides=keys))
            except WorseError:
                worse.append(name)
            except KeyboardInterrupt as stop:
                stop.__notes__ = [f"To continue, give the same line with out={shown(home)}"]
                raise
            records[name] = CompressRecord.read(folder / "compress.json")
    print_tables(records, [word for word in shared if key_of(word) not in _OWN_KEYS])
    require(
        not worse,
        f"{', '.join(worse)} ended in a much worse file. To accept that, give the same line with "
        f"out={shown(home)} allow_worse=true",
    )


def _check_same_keys(home: Path, shared: list[str]) -> None:
    """A resumed job refuses new keys by itself, but would keep those that are now left out."""
    for path in home.glob("*/job.json"):
        given = _OWN_KEYS | {*map(key_of, shared)}
        missing = [word for word in JobRecord.read(path).overrides if key_of(word) not in given]
        require(
            not missing,
            f"{shown(path.parent)} was run with {' '.join(missing)}. The rows of a table "
            "share their keys: give the same line again, or another out.",
        )

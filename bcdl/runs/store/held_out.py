"""Whether a job holds out the same examples as the jobs whose models it takes."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from bcdl.errors import BcdlError
from bcdl.runs.config.configs import read_config
from bcdl.runs.config.schema import Config, Group
from bcdl.runs.store.records import JobRecord, TrainRecord
from bcdl.runs.terminal import shown

_LOCATION = ("path", "root", "standardise")  # every other data key may have a say in the splits


def changed_splits(config: Config, data_hash: str) -> Iterator[str]:
    """A note for each model that was made from the same data under other data keys."""
    for source in dict.fromkeys((config.run, config.file, config.init, config.teacher.run)):
        then, now = _data_keys(Path(source), data_hash) if source else None, config.data
        if then is None:
            continue
        changed = [k for k in then | now if then.get(k) != now.get(k) and k not in _LOCATION]
        if changed:
            effect = (
                "Errors are measured on another sample of the held-out examples."
                if changed == ["limit"]  # which thins each split, and moves nothing between them
                else "The held-out examples may have been trained on, and the errors be too low."
            )
            yield (
                f"{shown(str(source))} was made with {_typed(then, changed)}, "
                f"and this job has {_typed(now, changed)}. {effect}"
            )


def _data_keys(source: Path, data_hash: str) -> Group | None:
    """Those of a run, or of a file that still lies in its job's folder, if it saw this data."""
    with suppress(BcdlError, OSError):  # what is wrong with a source is said when it is opened
        if source.is_dir():
            stored, seen = source / "config.yaml", TrainRecord.read(source / "train.json").data_hash
        elif source.suffix == ".bcdl":
            prefix = "compress." if source.with_name("compress.job.json").exists() else ""
            stored = source.with_name(f"{prefix}config.yaml")
            seen = JobRecord.read(source.with_name(f"{prefix}job.json")).data_hash or ""
        else:
            return None
        return read_config(stored).data if seen == data_hash else None
    return None


def _typed(data: Group, keys: list[str]) -> str:
    return " ".join(f"data.{key}={json.dumps(data.get(key), ensure_ascii=False)}" for key in keys)

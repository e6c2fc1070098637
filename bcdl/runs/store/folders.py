"""Output folders: a new one for each job, and nothing overwritten unasked."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from bcdl.errors import require
from bcdl.runs.config.schema import Config
from bcdl.runs.terminal import shown

OUTPUTS = Path("outputs")

SPLITS, WORSE = "splits.npz", "worse.bcdl"
OWN_FILES = ("job.json", "config.yaml", SPLITS)  # of every job, after a guest's prefix
TRAINED = ("checkpoint.pt", "posterior.npz", "train.json", "tensorboard/events.out.tfevents.*")
_COMPRESSED = (
    *("tuning.pt", "model.bcdl", "plain.bcdl", "calibrated.bcdl", "tuned.bcdl", "compress.json"),
    "recovering.pt",
    WORSE,  # in place of model.bcdl, unless that is allowed
    *(f"teacher/{name}" for name in (*TRAINED, "config.yaml", SPLITS)),
)
# What each job writes besides its record, as glob patterns.
RESULTS = {
    "train": TRAINED,
    "compress": _COMPRESSED,
    "eval": ("eval.json",),
    "run": (*TRAINED, *_COMPRESSED, "eval.json"),
}


@contextmanager
def output_folder(out: str | Path | None, name: str) -> Iterator[Path]:
    """`out`, or a new folder named by the time. What is made here goes again if it stays empty."""
    place = (Path(out) if out else OUTPUTS).resolve()
    made = [folder for folder in (place, *place.parents) if not folder.exists()]
    place.mkdir(parents=True, exist_ok=True)
    folder = place if out else _new_folder(place, name)
    try:
        yield folder
    finally:
        with suppress(OSError):
            for empty in made if out else [folder, *made]:
                empty.rmdir()


def existing(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def check_room(paths: list[Path], config: Config, remedy: str = "") -> None:
    """Refuses to replace `paths` unasked, or if the command reads one of them."""
    names = ", ".join(shown(path) for path in paths[:3]) + (" and more" if paths[3:] else "")
    message = f"This would overwrite {names}. Give another out=DIR, or add overwrite=true."
    require(config.overwrite or not paths, f"{message} {remedy}".strip())
    sources = {"init": config.init, "run": config.run, "file": config.file}
    for key, source in (sources | {"teacher.run": config.teacher.run}).items():
        needed = {Path(source).resolve() / name for name in ("", "checkpoint.pt") if source}
        require(
            needed.isdisjoint(paths),
            f"overwrite=true would delete what {key} reads. Give another out=DIR.",
        )


def _new_folder(parent: Path, name: str) -> Path:
    stem = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{name}"
    for number in count(1):
        folder = parent / (stem if number == 1 else f"{stem}_{number}")
        with suppress(FileExistsError):  # mkdir is atomic, so only one job gets each name
            folder.mkdir(parents=True)
            break
    return folder

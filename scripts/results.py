"""Runs the jobs behind docs/results.md, and prints its tables.

    python scripts/results.py FOLDER [PATTERN ...] [--jobs N] [--device cuda] [--publish]

A pattern picks jobs by study/row/seed, as in 'records/*' or '*/lenet5_smallest/0'. Each is `bcdl
run` in two halves, so that rows can share a trained net and the teacher. A finished job is not
repeated, and an interrupted one goes on, so take a new FOLDER after changing a recipe or the code.
`--publish` copies the median file of each record that was picked into docs/results, and draws the
figures there.
"""

import argparse
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

import bcdl
from bcdl.data import mnist
from bcdl.report.canvas import styled
from bcdl.report.figures import score_histograms
from bcdl.report.frontier import PUBLISHED_MNIST, Point, size_against_error
from bcdl.training.metrics import evaluate_file

PUBLISHED = Path(__file__).parents[1] / "docs" / "results"
TEACHER = "lenet5_teacher"  # at seed 0, it trains what the records' `teacher` keys describe


@dataclass(frozen=True)
class Row:
    trained: str  # the name under which its trained net is kept
    train: str
    compress: str
    taught: bool = False
    seeds: int = 1


def experiment(name: str, seeds: int = 1) -> Row:
    return Row(name, f"experiment={name}", f"experiment={name}", seeds=seeds)


def record(net: str, goal: str) -> Row:
    return Row(net, f"experiment={net}_smallest", f"experiment={net}_{goal}", True, seeds=3)


def baseline(net: str, name: str, train: str, compress: str = "") -> Row:
    recipe = f"experiment={net}_smallest"
    train = f"{recipe} ~model.first_layer {train}"
    return Row(f"{net}_{name}", train, f"{recipe} {compress}", taught=True)


STUDIES = {
    "records": {
        "lenet300_tiny": record("lenet300", "tiny"),
        "lenet300_smallest": record("lenet300", "smallest"),
        "lenet300_accurate": record("lenet300", "accurate"),
        "lenet5_tiny": record("lenet5", "tiny"),
        "lenet5_smallest": record("lenet5", "smallest"),
        "lenet5_accurate": record("lenet5", "accurate"),
    },
    "default": {"lenet300": Row("default", "", "", seeds=3)},
    "posterior": {
        "bayes": Row("default", "", "max_bytes=2000", seeds=3),
        "plain": Row("default_plain", "model=none", "max_bytes=2000", seeds=3),
    },
    "ablation": {
        row.trained: row
        for row in (
            baseline("lenet300", "plain", "model=none"),
            baseline("lenet300", "magnitude", "model=magnitude_pruning"),
            baseline(
                "lenet300",
                "int8",
                "model=none net.hidden=[32,32] net.init_std=null train.lr=5e-4",
                "bits=8",
            ),
        )
    },
    "scores": {"lenet300_jeffreys": experiment("lenet300_jeffreys")},
    "channels": {"resnet": experiment("resnet_channels")},
}


def read(folder: Path, name: str) -> dict[str, Any]:
    return json.loads((folder / f"{name}.json").read_text())


def finish(command: str, folder: Path, *words: str) -> Path:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        words = (*words, f"seed={folder.name}", "threads=1", f"out={folder}")
        if (folder / "job.json").exists():
            if read(folder, "job")["status"] == "finished":
                return folder
            words = (f"resume={folder}", *(word for word in words if word.startswith("device=")))
        line = [sys.executable, "-m", "bcdl", command, *words]
        subprocess.run(line, stdout=subprocess.DEVNULL, check=True)
    return folder


def run(root: Path, name: str, row: Row, device: str) -> None:
    def trained(folder: str, overrides: str) -> Path:
        return finish("train", root / "trained" / folder, *overrides.split(), f"device={device}")

    words = [f"run={trained(f'{row.trained}/{Path(name).name}', row.train)}", f"device={device}"]
    if row.taught:
        words.append(f"teacher.run={trained(f'{TEACHER}/0', f'experiment={TEACHER}')}")
    finish("compress", root / name, *row.compress.split(), *words)


def by_error(folder: Path) -> list[Path]:
    """A row's finished jobs, from the most accurate file to the least."""
    jobs = sorted(result.parent for result in folder.glob("*/compress.json"))
    return sorted(jobs, key=lambda job: read(job, "compress")["test_error"])


def table_row(root: Path, row: Row, jobs: list[Path]) -> str:
    median = jobs[len(jobs) // 2]
    parts = [root / "trained" / row.trained / median.name, median]
    parts += [root / "trained" / TEACHER / "0"] if row.taught else []
    file = read(median, "compress")
    stages = {stage["name"]: stage for stage in file["stages"]}
    untuned = stages.get("coded") or stages["calibrated"]
    files = [read(job, "compress") for job in sorted(jobs)]
    cells = [
        f"{median.parent.name}, seed {median.name}",
        f"{stages['dense']['test_error']:.2f}",
        "-".join(map(str, stages["shrunk"]["units"])),
        f"{file['estimated_rates']['pruning']:.0f} at {stages['shrunk']['test_error']:.2f}",
        f"{untuned['bytes']:,} at {untuned['test_error']:.2f}",
        "; ".join(f"{each['bytes']:,} at {each['test_error']:.2f}" for each in files),
        "-".join(str(layer["units"]) for layer in file["layers"]),
        f"{file['macs']:,} of {file['dense_macs']:,}",
        f"{sum(read(part, 'job')['seconds'] for part in parts) / 60:.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def publish(root: Path, rows: set[Path]) -> None:
    for row in rows:
        if row.parent.name == "records":
            jobs = by_error(root / row)
            shutil.copyfile(jobs[len(jobs) // 2] / "model.bcdl", PUBLISHED / f"{row.name}.bcdl")
    dataset, points = mnist.load(), []
    for path in sorted(PUBLISHED.glob("lenet*.bcdl")):
        file, (net, goal) = bcdl.load(path), path.stem.split("_")
        error = evaluate_file(file, dataset.test, dataset.task).error
        points.append(Point(f"bcdl, {goal}", file.nbytes, error, net))
    with styled():
        size_against_error([*points, *PUBLISHED_MNIST]).savefig(PUBLISHED / "sizes.png", dpi=130)
        if Path("scores/lenet300_jeffreys") in rows:
            with np.load(root / "trained/lenet300_jeffreys/0/posterior.npz") as held:
                scores = {key.split("/")[0]: held[key] for key in held if key.endswith("/score")}
            score_histograms(scores, threshold=3).savefig(PUBLISHED / "scores.png", dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--jobs", type=int, default=2, help="at once, with one thread each")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--publish", action="store_true")
    options = parser.parse_args()

    chosen = {
        f"{study}/{name}/{seed}": row
        for study, rows in STUDIES.items()
        for name, row in rows.items()
        for seed in range(row.seeds)
        if any(fnmatch(f"{study}/{name}/{seed}", pattern) for pattern in options.patterns)
    }
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(lambda name: run(options.folder, name, chosen[name], options.device), chosen))
    print(
        "| Median job | Trained, % | Units | Pruning rate at % | Untuned file, B at % "
        "| Final file of each seed, B at % | Its units | Multiply-adds | Minutes |\n"
        + "|---" * 9
        + "|"
    )
    for folder, row in {Path(name).parent: row for name, row in chosen.items()}.items():
        print(table_row(options.folder, row, by_error(options.folder / folder)))
    if options.publish:
        publish(options.folder, {Path(name).parent for name in chosen})


if __name__ == "__main__":
    main()

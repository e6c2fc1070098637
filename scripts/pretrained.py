"""Compresses pretrained models with NNCodec, nearest rounding and bcdl, side by side.

`run` appends a result to a JSON file for each setting, and `report` prints and draws them:

    pretrained.py run results.json resnet8 cifar10.npz float nearest:step=3 bcdl:max_bytes=24000 \\
        --net resnet8.py:ResNet8 --weights resnet8.safetensors
    pretrained.py run results.json distilbert sst2 nncodec:qp=-22 --nncodec venv/bin/python
    pretrained.py report results.json --figure sizes.svg

A setting is an arm, and keywords for `bcdl.compress` or NNCodec's `compress`, as ARM:KEY=JSON,...
bcdl's arm also takes epochs of tuning, and NNCodec's an embedding_qp for embedding tables.
Writing, and loading up to float arrays, each run in a process of their own.
The quality is the decoded file's.
"""

import argparse
import json
import resource
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time
from typing import Any

# Only the standard library is imported here: NNCodec's interpreter imports this file too, and a
# large parent would count in its children's peak memory.

Record = dict[str, Any]

ARMS = {"float": "Float", "nncodec": "NNCodec", "nearest": "Nearest rounding", "bcdl": "bcdl"}
MODELS = {
    "resnet8": ("ResNet-8, CIFAR-10", "Accuracy (%)"),
    "distilbert": ("DistilBERT, SST-2", "Accuracy (%)"),
    "distilgpt2": ("distilgpt2, WikiText-2", "Perplexity"),
}


@contextmanager
def measured(record: Record, stage: str) -> Iterator[None]:
    """Notes the seconds that the body takes, and the process's peak memory by its end."""
    start, start_cpu = perf_counter(), process_time()
    yield
    unit = 1 if sys.platform == "darwin" else 1024
    record[stage] = {
        "seconds": round(perf_counter() - start, 3),
        "cpu_seconds": round(process_time() - start_cpu, 3),
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit,
    }


@contextmanager
def job() -> Iterator[tuple[str, Path, Record]]:
    """In a worker: its stage, its folder, and the record, to which it adds what it measures."""
    stage, path = sys.argv[1], Path(sys.argv[2])
    record = json.loads(path.read_text())
    yield stage, path.parent, record
    path.write_text(json.dumps(record))


def setting(text: str) -> Record:
    arm, _, keywords = text.partition(":")
    if arm not in ARMS:
        raise argparse.ArgumentTypeError(f"{arm} is none of {', '.join(ARMS)}")
    pairs = [pair.split("=") for pair in keywords.split(",") if pair]
    return {"arm": arm, "options": {key: json.loads(value) for key, value in pairs}}


def measure(record: Record, sources: Record, nncodec: str) -> Record:
    here = Path(__file__).parent
    ours = [sys.executable, str(here / "pretrained_models.py")]
    theirs = [nncodec, str(here / "pretrained_nncodec.py")]
    stages = {
        "float": [(ours, "float")],
        "nncodec": [(ours, "export"), (theirs, "write"), (theirs, "load"), (ours, "import")],
    }.get(record["arm"], [(ours, "write"), (ours, "load")])
    with TemporaryDirectory() as folder:
        path = Path(folder, "record.json")
        path.write_text(json.dumps(record | {"sources": sources}))
        for worker, stage in stages:
            subprocess.run([*worker, stage, path], check=True, stdout=sys.stderr)
        record = json.loads(path.read_text())
    del record["sources"]
    return record


def run(arguments: argparse.Namespace) -> None:
    path = arguments.results
    sources = {name: getattr(arguments, name) for name in ("data", "net", "weights")}
    for chosen in arguments.settings:
        record = measure({"model": arguments.model, **chosen}, sources, arguments.nncodec)
        records = json.loads(path.read_text()) if path.exists() else []
        path.write_text(json.dumps([*records, record], indent=1) + "\n")
        print(row(record), flush=True)


def row(record: Record) -> str:
    cells = [
        ARMS[record["arm"]],
        ", ".join(f"{key}={value}" for key, value in record["options"].items()),
        f"{record['bytes']:,}",
        f"{record['quality']:.2f}",
    ]
    for stage in (record.get("write"), record.get("load")):
        if stage:
            cells += [f"{stage['seconds']:.2f} ({stage['cpu_seconds']:.2f})"]
            cells += [f"{stage['peak_bytes'] / 1e6:,.0f}"]
        else:
            cells += ["", ""]
    return f"| {' | '.join(cells)} |"


def report(arguments: argparse.Namespace) -> None:
    records = json.loads(arguments.results.read_text())
    records.sort(key=lambda record: (list(ARMS).index(record["arm"]), -record["bytes"]))
    by_model = {m: found for m in MODELS if (found := [r for r in records if r["model"] == m])}
    for model, found in by_model.items():
        title, quality = MODELS[model]
        stages = "Write, s (CPU s) | Peak MB | Load, s (CPU s) | Peak MB"
        print(f"### {title}\n\n| Method | Setting | Bytes | {quality} | {stages} |")
        print("|---|---|" + "--:|" * 6, *map(row, found), "", sep="\n")
    if arguments.figure:
        draw(by_model, arguments.figure)


def draw(by_model: dict[str, list[Record]], path: Path) -> None:
    from matplotlib.ticker import EngFormatter

    from bcdl.report import canvas

    colours = {"nncodec": canvas.ORANGE, "nearest": canvas.MUTED, "bcdl": canvas.BLUE}
    with canvas.styled():
        figure, panels = canvas.panels(len(by_model), len(by_model), (3.6, 3))
        for axes, (model, records) in zip(panels, by_model.items(), strict=True):
            for arm, label in ARMS.items():
                points = [(r["bytes"], r["quality"]) for r in records if r["arm"] == arm]
                if points and arm == "float":
                    axes.axhline(points[0][1], color=canvas.INK, ls=":", lw=1, label=label)
                elif points:
                    axes.plot(*zip(*points, strict=True), "o-", color=colours[arm], label=label)
            title, quality = MODELS[model]
            axes.set(title=title, xlabel="File size", ylabel=quality)
            axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
            axes.xaxis.set_major_formatter(EngFormatter("B"))
            axes.locator_params("x", nbins=5)
            axes.legend()
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    modes = parser.add_subparsers(required=True)
    running, reporting = modes.add_parser("run"), modes.add_parser("report")
    for mode, function in (running, run), (reporting, report):
        mode.add_argument("results", type=Path, metavar="RESULTS.json")
        mode.set_defaults(function=function)
    running.add_argument("model", choices=MODELS)
    running.add_argument(
        "data",
        help="CIFAR-10 as an .npz in Keras's layout, the folder of SST-2's train.tsv and dev.tsv, "
        "or that of WikiText-2's valid.txt and test.txt",
    )
    running.add_argument("settings", nargs="+", type=setting, metavar="ARM[:KEY=JSON,...]")
    running.add_argument("--net", metavar="FILE.py:CLASS", help="ResNet-8, for pixels of 0 to 255")
    running.add_argument("--weights", metavar="FILE.safetensors", help="its weights")
    running.add_argument("--nncodec", metavar="PYTHON", help="an interpreter that has nncodec")
    reporting.add_argument("--figure", type=Path, help="where to draw size against quality")
    arguments = parser.parse_args()
    if arguments.function is run:
        if arguments.model == "resnet8" and not (arguments.net and arguments.weights):
            running.error("resnet8 needs --net and --weights")
        if not arguments.nncodec and any(s["arm"] == "nncodec" for s in arguments.settings):
            running.error("NNCodec needs numpy below 2: give it a venv, and pass --nncodec")
    arguments.function(arguments)


if __name__ == "__main__":
    main()

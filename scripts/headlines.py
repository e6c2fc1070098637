"""Runs the headline results again, and prints each beside its recorded figure.

    python scripts/headlines.py FOLDER [NAME ...] [--seeds N] [--sst2 FOLDER] \\
        [--cifar10 FILE.npz --net FILE.py:CLASS --weights FILE.safetensors]

With no name, it runs every one whose data is at hand. The MNIST recipes take from two minutes to
half an hour a seed. A finished job in FOLDER is not repeated, so take a new one after a change.
It exits with an error if a file is larger, or has more error, than the spread of seeds explains.
"""

import argparse
import sys
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

import pretrained
import results

_MORE_BYTES = 1.04


class Figure(NamedTuple):
    bytes: int
    error: float  # percent
    spread: float = 0.0  # the points by which seeds differ

    def __str__(self) -> str:
        return f"{self.bytes:,} B at {self.error:.2f}%"


RECORDED = {
    "default": Figure(3390, 1.74, 0.2),
    "lenet300_tiny": Figure(1697, 1.68, 0.15),
    "lenet300_smallest": Figure(3197, 1.36, 0.15),
    "lenet300_accurate": Figure(4998, 1.22, 0.1),
    "lenet5_tiny": Figure(995, 0.80, 0.15),
    "lenet5_smallest": Figure(1454, 0.74, 0.1),
    "lenet5_accurate": Figure(2863, 0.67, 0.1),
    "resnet8": Figure(23_889, 13.57, 0.4),
    "distilbert": Figure(13_843_365, 9.29, 0.8),
}
_MAX_BYTES = {"resnet8": 24_000, "distilbert": 14_000_000}


def of_recipe(name: str, options: argparse.Namespace) -> Figure:
    """The medians over the seeds."""
    study, row = ("default", "lenet300") if name == "default" else ("records", name)
    for seed in range(options.seeds):
        results.run(options.folder, f"{study}/{row}/{seed}", results.STUDIES[study][row], "auto")
    records = [
        results.read(job, "compress") for job in results.by_error(options.folder / study / row)
    ]
    return Figure(*(median_high(each[key] for each in records) for key in ("bytes", "test_error")))


def of_pretrained(name: str, data: str, options: argparse.Namespace) -> Figure:
    setting = {"model": name, "arm": "bcdl", "options": {"max_bytes": _MAX_BYTES[name]}}
    sources = {"data": data, "net": options.net, "weights": options.weights}
    record = pretrained.measure(setting, sources, nncodec="")
    return Figure(record["bytes"], 100 - record["quality"])


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=", ".join(RECORDED))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cifar10", help="in Keras's layout, for resnet8")
    parser.add_argument("--net", help="ResNet-8, for pixels of 0 to 255")
    parser.add_argument("--weights", help="its weights")
    parser.add_argument("--sst2", help="the folder of train.tsv and dev.tsv, for distilbert")
    options = parser.parse_args()
    data = {
        "resnet8": options.net and options.weights and options.cifar10,
        "distilbert": options.sst2,
    }
    at_hand = [name for name in RECORDED if data.get(name, True)]
    if lacking := [name for name in options.names if name not in at_hand]:
        parser.error(f"{', '.join(lacking)}: no such headline, or its data was not given")

    print("| Headline | Recorded | Now | |\n|---|--:|--:|---|")
    holds = []
    for name in options.names or at_hand:
        then = RECORDED[name]
        now = of_pretrained(name, data[name], options) if name in data else of_recipe(name, options)
        holds.append(
            now.bytes <= _MORE_BYTES * then.bytes and now.error <= then.error + then.spread
        )
        print(f"| {name} | {then} | {now} | {'holds' if holds[-1] else 'WORSE'} |", flush=True)
    return not all(holds)


if __name__ == "__main__":
    sys.exit(main())

"""Narrows DistilBERT or ResNet-8, and reports accuracy against measured latency.

    faster.py run FOLDER distilbert SST2 laplace:max_compute=0.5,max_bytes=12000000
    faster.py run FOLDER resnet8 cifar10.npz magnitude:max_compute=0.5,epochs=2,examples=16000 \\
        --net resnet8.py:ResNet8 --weights resnet8.safetensors
    faster.py report FOLDER resnet8 cifar10.npz --net ... --weights ... [--figure faster.png]

A setting is an arm and keywords for `bcdl.compress`, as ARM:KEY=JSON,... It also takes the `epochs`
of tuning, and the number of training `examples`. Every arm goes through the same pipeline:

    laplace     bcdl as it is.
    magnitude   The groups with the smallest weights go, evenly from all layers, with no refit.
    scales      Half the epochs train `bayes_compression`, whose scales then rank the groups.

`run` saves a file for each. `report` scores the decoded files on the test set, and times them in
turns on one thread at batch 1: DistilBERT in torch on 32 tokens, and ResNet-8 in ONNX Runtime.
"""

import argparse
import copy
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from time import process_time, thread_time
from typing import Any
from unittest.mock import patch

import numpy as np
import pretrained_models
import torch
import torch.nn.functional as F
from latency import open_session
from pretrained import MODELS, Record
from torch import Tensor, nn

import bcdl
from bcdl.compression.network.base import Network
from bcdl.compression.prune import groups
from bcdl.compression.prune.allocation import Work, cuts
from bcdl.compression.prune.surgery import Surgery
from bcdl.data.augment import BY_NAME
from bcdl.graph.weights import Array
from bcdl.groups.families import Family
from bcdl.methods.convert import noisy_layers
from bcdl.report import canvas

ARMS = {"laplace": "Laplace scores", "magnitude": "Magnitude", "scales": "Bayesian scales"}
SENTENCES, IMAGES, HELD_OUT, BATCH, TOKENS, TURNS = 512, 48_000, 2000, 64, 32, 300


class ByMagnitude(Surgery):
    def __init__(self, job: Any, exact: Any, axes: Any) -> None:
        self.axes = axes

    def ranked(self, network: Network, family: Family) -> tuple[list[int], Array]:
        power = np.zeros(len(family))
        for axis in self.axes.keys() & family.places.keys():
            key, number = self.axes[axis]
            lines = network.weights[key].real.swapaxes(0, number)[family.places[axis]]
            power += np.square(lines).reshape(len(family), -1).sum(1) / np.square(lines).mean()
        return power.argsort().tolist(), power

    def refitted(self, masked: Network) -> Network:
        return masked


def evenly(work: Work, _: Any, most: float) -> dict[Family, int]:
    def gone(share: float) -> dict[Family, int]:
        return {f: min(cuts(f, 2), key=lambda n: abs(n - share * len(f))) for f in work.families}

    return next(each for each in map(gone, np.linspace(0, 1, 1001)) if work.left(each) <= most)


def by_scales(
    scores: Mapping[str, Array], surgery: Surgery, network: Network, family: Family
) -> Any:
    """A group's loss is the signal-to-noise ratio of its scale."""
    axis = family.readers[0]
    name = network.origin(surgery.axes[axis][0]).name
    signal = np.exp(-scores[name][family.places[axis][:, 0]])
    return signal.argsort().tolist(), np.cumsum([0, *np.sort(signal)])


def trained(net: nn.Module, x: Tensor, y: Tensor, epochs: int) -> nn.Module:
    """With the data, the loss and the schedule that tuning has."""
    model = bcdl.convert(net, example_input=x[:2], max_variance=1e-3).train()
    named, augment = list(model.named_parameters()), BY_NAME["crop_flip"]()
    scales, others = ([p for n, p in named if ("scale" in n) == own] for own in (True, False))
    optimizer = torch.optim.Adam(others, 2e-3)
    optimizer.add_param_group({"params": scales, "lr": 0.05})
    batches = [each for _ in range(epochs) for each in torch.randperm(len(x)).split(BATCH)]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for rows in batches:
        loss = F.cross_entropy(model(augment(x[rows])), y[rows])
        optimizer.zero_grad()
        (loss + 0.1 * bcdl.kl(model) / len(x)).backward()
        optimizer.step()
        schedule.step()
        bcdl.constrain(model)
    return model


@contextmanager
def prepared(name: str, arm: str, options: Record, sources: Record) -> Iterator[tuple[Any, Any]]:
    """The model and its example. It turns `options` into those of `bcdl.compress`."""
    model, batches, _, weights_only = getattr(pretrained_models, name)(sources)
    epochs, count = options.pop("epochs", 0), options.pop("examples", None)
    options |= {"weights_only": weights_only, "allow_worse": True}
    tuning = partial(bcdl.Tuning, precision="bfloat16")
    with ExitStack() as patches:
        if name == "distilbert":
            options["calibration"] = pretrained_models.whole_sentences(sources, count or SENTENCES)
            options["tune"] = tuning(epochs, BATCH // 2, temperature=6) if epochs else None
        else:
            data, count = np.load(sources["data"]), count or IMAGES
            x = torch.tensor(data["x_train"]).permute(0, 3, 1, 2).float()
            y = torch.tensor(data["y_train"]).flatten().long()
            model = model.to(memory_format=torch.channels_last)
            options |= {"data": (x[:count], y[:count]), "val_data": (x[-HELD_OUT:], y[-HELD_OUT:])}
            if arm == "scales":
                torch.manual_seed(options.get("seed", 0))
                noisy = trained(model, x[:count], y[:count], epochs // 2)
                epochs -= epochs // 2
                posteriors = (
                    (name, each.posterior()) for name, each in noisy_layers(noisy).items()
                )
                scores = {name: np.ravel(each.score.detach()) for name, each in posteriors}  # type: ignore[union-attr]
                model = bcdl.freeze(noisy, prune=False)
                patches.enter_context(
                    patch.object(Surgery, "ranked", lambda *a: by_scales(scores, *a))
                )
            options["tune"] = tuning(epochs=epochs, batch_size=BATCH, distill=0)
            options["augment"] = "crop_flip" if epochs else None
        if arm == "magnitude":
            patches.enter_context(patch.multiple(groups, Surgery=ByMagnitude, allocate=evenly))
        yield model, batches[0]


def run(name: str, folder: Path, setting: str, sources: Record) -> None:
    arm, _, keywords = setting.partition(":")
    options = {key: json.loads(x) for key, x in (pair.split("=") for pair in keywords.split(","))}
    start = process_time()
    with prepared(name, arm, options, sources) as (model, example):
        small = bcdl.compress(model, example, **options)
    small.save(folder / name / f"{arm} {keywords}.bcdl")
    print(f"{setting}: {small}, in {process_time() - start:.0f} CPU s. {small.check}", flush=True)


@torch.no_grad()
def report(name: str, folder: Path, sources: Record) -> list[Record]:
    model, batches, score, weights_only = getattr(pretrained_models, name)(sources)
    files = {path.stem: bcdl.load(path) for path in sorted((folder / name).glob("*.bcdl"))}
    calls: list[Callable[[], Any]]
    if weights_only:
        nets = [model, *(file.load_into(copy.deepcopy(model)) for file in files.values())]
        calls = [partial(net, batches[-1]["input_ids"][-1:, :TOKENS]) for net in nets]
    else:
        nets = [model, *(file.to_torch() for file in files.values())]
        sessions = (
            open_session(f.program)
            for f in (bcdl.compress(model, batches[0], bits=16), *files.values())
        )
        image = batches[0][:1].numpy()
        calls = [partial(each.run, None, {each.get_inputs()[0].name: image}) for each in sessions]
    times = [[_seconds(call) for call in calls] for _ in range(TURNS // (6 if weights_only else 1))]
    latencies = [1000 * median(each) for each in zip(*times, strict=True)]
    sizes = [sum(p.nbytes for p in model.parameters()), *(file.nbytes for file in files.values())]
    print("| Setting | Bytes | Accuracy | ms | Speed-up |\n|---|--:|--:|--:|--:|")
    rows = []
    for setting, size, net, ms in zip(["float", *files], sizes, nets, latencies, strict=True):
        rows.append({"setting": setting, "accuracy": score(net), "ms": ms})
        cells = f"{size:,} | {rows[-1]['accuracy']:.2f}% | {ms:.3g} | {latencies[0] / ms:.2f}x"
        print(f"| {setting} | {cells} |", flush=True)
    return rows


def _seconds(call: Callable[[], Any]) -> float:
    start = thread_time()
    call()
    return thread_time() - start


def draw(folder: Path, path: Path) -> None:
    """Every model that has been reported. Hollow marks are without tuning."""
    reported = [name for name in MODELS if (folder / f"{name}.json").exists()]
    with canvas.styled():
        figure, panels = canvas.panels(len(reported), len(reported), (4.2, 3))
        for axes, name in zip(panels, reported, strict=True):
            dense, *rows = json.loads((folder / f"{name}.json").read_text())
            axes.plot(dense["ms"], dense["accuracy"], "s", color=canvas.INK, label="Float model")
            for (arm, label), colour in zip(
                ARMS.items(), (canvas.BLUE, canvas.MUTED, canvas.ORANGE), strict=True
            ):
                for tuned in (False, True):
                    own = (r for r in rows if r["setting"].startswith(arm))
                    points = [
                        (r["ms"], r["accuracy"]) for r in own if ("epochs" in r["setting"]) == tuned
                    ]
                    style: Record = {"color": colour, "mfc": colour if tuned else "none"}
                    if points:
                        axes.plot(
                            *zip(*points, strict=True),
                            "o",
                            label=label + ", tuned" * tuned,
                            **style,
                        )
            axes.set(title=MODELS[name][0], xlabel="Latency (ms)", ylabel=MODELS[name][1])
            axes.set_xlim(0, 1.1 * dense["ms"])
        marks = {str(line.get_label()): line for axes in panels for line in axes.lines}
        figure.legend(marks.values(), marks, loc="outside lower center", ncols=3)
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("mode", choices=["run", "report"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", choices=["distilbert", "resnet8"])
    parser.add_argument("data", help="as for pretrained.py")
    parser.add_argument("settings", nargs="*")
    for option in ("--net", "--weights", "--figure"):
        parser.add_argument(option)
    given = parser.parse_args()
    torch.set_num_threads(1)
    (given.folder / given.model).mkdir(parents=True, exist_ok=True)
    for setting in given.settings:
        run(given.model, given.folder, setting, vars(given))
    if given.mode == "report":
        rows = report(given.model, given.folder, vars(given))
        (given.folder / f"{given.model}.json").write_text(json.dumps(rows))
        if given.figure:
            draw(given.folder, Path(given.figure))


if __name__ == "__main__":
    main()

"""Times bcdl's `fit` beside the textbook code and its fair variant, on MNIST.

Each runs in a process of its own, and they take turns epoch by epoch, so that whatever else loads
the machine slows all. An epoch trains on the 60,000 training images and evaluates the 10,000
test images, which choose nothing. bcdl's also writes its checkpoint.
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import textbook
import torch

from bcdl.capture.lower import lower
from bcdl.data import mnist
from bcdl.data.examples import Examples
from bcdl.graph.program import Signature
from bcdl.methods.convert import convert, noisy_layers
from bcdl.nets.lenet import LeNet5, LeNet300
from bcdl.training.elbo import fit
from bcdl.training.narrow import live_units
from bcdl.training.recipe import Recipe

FULL_WIDTH = Recipe(remove_dead=False)
PRUNING = Recipe(40, lr=2e-3, variance_lr=1e-2, scale_lr=5e-3, kl_weight=0.3, warmup_epochs=5)
PRUNING_FIRST_LAYER = {"max_variance": 0.04}
MULTIPLY_ADDS = {  # of each layer, for one image
    "lenet300": (784 * 300, 300 * 100, 100 * 10),
    "lenet5": (24 * 24 * 25 * 20, 8 * 8 * 500 * 50, 800 * 500, 500 * 10),
}

Splits = list[tuple[np.ndarray, np.ndarray]]  # images and labels, to train on and to test on
Errors = Iterator[tuple[float, str]]  # after each epoch: the test error and the live units
Trainer = Callable[[argparse.Namespace, Splits, int, Path], Errors]


@dataclass(frozen=True)
class Lap:
    seconds: float
    error: float
    units: str
    peak_bytes: int


def train_textbook(
    args: argparse.Namespace, splits: Splits, seed: int, folder: Path, fair: bool = False
) -> Errors:
    train, test = (textbook.Digits(*split) for split in splits)
    errors = textbook.fit(
        getattr(textbook, args.net)(), train, test, args.epochs, args.device, fair
    )
    return ((error, "all") for error in errors)


def train_bcdl(args: argparse.Namespace, splits: Splits, seed: int, folder: Path) -> Errors:
    signature = Signature((28, 28), "grey", pixels=True)
    train, test = (
        Examples.whole(torch.from_numpy(x), torch.from_numpy(y).long(), signature).to(args.device)
        for x, y in splits
    )
    net = (LeNet300 if args.net == "lenet300" else LeNet5)(signature.net_shape, 10)
    model = convert(net, first_layer=PRUNING_FIRST_LAYER if args.prune else None)
    for layer in noisy_layers(model).values():
        layer.draw(0.01)
    program = lower(model.to(args.device), train.batch(slice(0, 2))[0], signature)
    recipe = PRUNING if args.prune else FULL_WIDTH
    epochs = fit(
        model,
        train,
        test,
        replace(recipe, epochs=args.epochs, cuda_graphs=args.cuda_graphs),
        seed=seed,
        checkpoint=folder / "checkpoint.pt",
        live_units=partial(live_units, program, model),
    )
    return ((epoch.val_error, "-".join(map(str, epoch.units.values()))) for epoch in epochs)


def serve(trainer: Trainer, args: argparse.Namespace, seed: int, pipe: Connection) -> None:
    """Says when it is ready, then runs one epoch for each true message."""
    with np.load(Path(mnist.__file__).with_name("mnist.npz")) as file:
        splits = [
            (file[f"x_{part}"].repeat(args.data, 0), file[f"y_{part}"].repeat(args.data, 0))
            for part in ("train", "test")
        ]
    torch.manual_seed(seed)
    torch.zeros(1, device=args.device)  # starting CUDA is no part of an epoch
    with TemporaryDirectory() as folder:
        errors = trainer(args, splits, seed, Path(folder))
        pipe.send(None)
        while pipe.recv():
            start = time.perf_counter()
            error, units = next(errors)
            pipe.send(Lap(time.perf_counter() - start, error, units, peak_bytes(args.device)))


def peak_bytes(device: str) -> int:
    if device == "cpu":
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return torch.cuda.max_memory_allocated()


def race(args: argparse.Namespace, seed: int) -> dict[str, list[Lap]]:
    context = multiprocessing.get_context("spawn")
    pipes: dict[str, Any] = {}
    workers = []
    fair = partial(train_textbook, fair=True)
    for name, trainer in (("textbook", train_textbook), ("fair", fair), ("bcdl", train_bcdl)):
        pipes[name], far_end = context.Pipe()
        workers.append(context.Process(target=serve, args=(trainer, args, seed, far_end)))
        workers[-1].daemon = True
        workers[-1].start()
        far_end.close()
    for pipe in pipes.values():
        pipe.recv()
    laps: dict[str, list[Lap]] = {name: [] for name in pipes}
    for epoch in range(args.epochs):
        for name in pipes if epoch % args.textbook_every == 0 else ["bcdl"]:
            pipes[name].send(True)
            laps[name].append(lap := pipes[name].recv())
            print(
                f"seed {seed}  epoch {epoch + 1:2}  {name:8} {lap.seconds:7.3f} s  "
                f"{lap.error:5.2f}%  units {lap.units}",
                flush=True,
            )
    for pipe, worker in zip(pipes.values(), workers, strict=True):
        pipe.send(False)
        worker.join()
    return laps


def floor_seconds(args: argparse.Namespace) -> float:
    """An epoch's matrix products at full width, at the rate of one large float32 product.

    A layer takes six in training: mean and variance, each forward, back to the weights and back to
    the inputs. Only a first convolution, whose inputs have no scales, needs none to the inputs.
    """
    layers = MULTIPLY_ADDS[args.net]
    training = 6 * sum(layers) - (2 * layers[0] if args.net == "lenet5" else 0)
    size = 1024 if args.device == "cpu" else 8192
    matrix = torch.randn(size, size, device=args.device)
    seconds = []
    for _ in range(20):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return args.data * (60_000 * training + 10_000 * sum(layers)) * min(seconds) / size**3


def report(args: argparse.Namespace, races: list[dict[str, list[Lap]]]) -> None:
    where = f"{torch.get_num_threads()} CPU threads"
    where = where if args.device == "cpu" else torch.cuda.get_device_name()
    print(f"\n{args.net}, {60_000 * args.data:,} images, {where}, torch {torch.__version__}")
    print("          mean s  median s  peak MB  epochs  last test error of each seed")
    seconds = {}
    for name in races[0]:
        runs = [laps[name] for laps in races]
        seconds[name] = [lap.seconds for run in runs for lap in run]
        errors = [run[-1].error for run in runs]
        print(
            f"{name:8} {mean(seconds[name]):7.3f} {median(seconds[name]):9.3f} "
            f"{max(run[-1].peak_bytes for run in runs) / 1e6:8.0f} {len(runs[0]):7}  "
            f"{' '.join(f'{error:.2f}' for error in errors)} (mean {mean(errors):.2f}%)"
        )
    for name in ("textbook", "fair"):
        ratios = [average(seconds[name]) / average(seconds["bcdl"]) for average in (mean, median)]
        print(f"Over {name}: {ratios[0]:.2f}x by the mean epoch, {ratios[1]:.2f}x by the median.")
    floor = floor_seconds(args)
    print(
        f"The matrix products alone would take an estimated {floor:.3f} s at full width; "
        f"bcdl's median epoch is {median(seconds['bcdl']) / floor:.1f} times that."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--net", choices=list(MULTIPLY_ADDS), default="lenet300")
    add("--epochs", type=positive, help="5, or 40 with --prune")
    add("--seeds", type=positive, default=1, help="how many")
    add("--prune", action="store_true", help="a recipe that removes dead units as it goes")
    add("--data", type=positive, default=1, help="repeat the images this many times")
    add("--cuda-graphs", action="store_true")
    add("--textbook-every", type=positive, default=1, help="run the baselines every Nth turn only")
    args = parser.parse_args()
    args.epochs = args.epochs or (PRUNING if args.prune else FULL_WIDTH).epochs
    report(args, [race(args, seed) for seed in range(args.seeds)])


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


if __name__ == "__main__":
    main()

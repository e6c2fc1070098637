"""`bcdl train`: a checkpoint, train.json and posterior.npz."""

import io
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from bcdl.capture.lower import lower
from bcdl.data.dataset import Dataset
from bcdl.errors import printable, require
from bcdl.methods.convert import noisy_layers
from bcdl.runs.build import build_model, class_names, example_of, job_dataset, seed_everything
from bcdl.runs.job import Job
from bcdl.runs.records import (
    EpochRecord,
    TrainRecord,
)
from bcdl.runs.schema import Config, flatten
from bcdl.runs.terminal import command_line, dashed, percent, print_table, shown
from bcdl.storage import write_atomically
from bcdl.training.loop import Epoch, fit
from bcdl.training.metrics import evaluate
from bcdl.training.narrow import live_units


def main(job: Job) -> float:
    error = train(job, job_dataset(job))
    words = ["compress"]
    if experiment := job.record.choices.get("experiment"):
        words += ["--config-dir", shown(job.record.config_dir)] if job.record.config_dir else []
        words.append(f"experiment={experiment}")
    print(f"\nNext: {command_line(*words, run=job.home)}")
    return error


def train(job: Job, dataset: Dataset) -> float:
    """Trains the job's net, unless that is done already, and returns its validation error."""
    config = job.config
    require(
        not config.tensorboard or find_spec("tensorboard"),
        "tensorboard=true needs TensorBoard. Run: pip install 'bcdl[tensorboard]'",
    )
    if job.resumed and (job.folder / "checkpoint.pt").exists():
        config = replace(config, init=None)  # the checkpoint has taken its place
    model = build_model(config, dataset)
    # What compression cannot handle should be named now, not after hours of training.
    program = lower(model, example_of(dataset), dataset.signature)
    require(
        program.output_shape == (dataset.outputs,),
        f"The net gives outputs of shape {program.output_shape} for each example, but the data "
        f"has {dataset.outputs} classes. Give its last layer {dataset.outputs} outputs.",
    )
    require(
        not program.ends_in_softmax,
        "The net ends in a softmax, which the loss would apply again. Let it return logits.",
    )
    _print_summary(job, model, dataset)
    result = fit_into(job.folder, model, config, dataset, partial(live_units, program, model))
    print()
    seconds = sum(result.epoch_seconds)
    row = [str(len(result.epochs)), f"{seconds:.1f}"]
    row += [percent(result.val_error), percent(result.test_error)]
    print_table(["epochs", "seconds", "val error", "test error"], [row], left=0)
    return result.val_error


def fit_into(
    folder: Path,
    model: nn.Module,
    config: Config,
    dataset: Dataset,
    live: Callable[[], Any] | None = None,
) -> TrainRecord:
    """Trains from the folder's checkpoint, if it has one, and returns what train.json holds."""
    if (folder / "train.json").exists():
        return TrainRecord.read(folder / "train.json")
    seed_everything(config.seed)
    progress = fit(
        model,
        dataset.train,
        dataset.val,
        config.train,
        seed=config.seed,
        checkpoint=folder / "checkpoint.pt",
        live_units=live,
    )
    epochs = []
    for epoch in _logged(progress, folder / "tensorboard") if config.tensorboard else progress:
        epochs.append(epoch)
        tqdm.write(
            f"  epoch {len(epochs)}/{config.train.epochs}  loss {epoch.loss:.4f}  "
            f"KL {epoch.kl:.4g}  val error {percent(epoch.val_error)}  "
            + (f"units {dashed(epoch.units.values())}  " if epoch.units else "")
            + f"{epoch.seconds:.1f} s"
        )
    test = evaluate(model, dataset.test)
    result = TrainRecord(
        test_error=test.error,
        val_error=evaluate(model, dataset.val).error,
        epoch_seconds=[epoch.seconds for epoch in epochs],
        epochs=[EpochRecord(**asdict(epoch)) for epoch in epochs],
        calibration=test.calibration,
        threshold=next(iter(noisy_layers(model).values())).threshold,
        input_shape=list(dataset.signature.net_shape),
        pixels=dataset.signature.pixels,
        class_names=class_names(dataset),
        data_hash=dataset.fingerprint,
    )
    _write_posterior(folder / "posterior.npz", model)
    result.write(folder / "train.json")
    return result


def _logged(epochs: Iterator[Epoch], folder: Path) -> Iterator[Epoch]:
    from torch.utils.tensorboard import SummaryWriter

    # A resumed job yields its earlier epochs again, so TensorBoard is told to drop the old ones.
    with closing(SummaryWriter(str(folder), purge_step=0)) as writer:
        for epoch in epochs:
            scalars = flatten(asdict(epoch))
            for name, value in scalars.items():
                if name != "epoch" and isinstance(value, int | float):
                    writer.add_scalar(name.replace(".", "/", 1), value, epoch.epoch)
            writer.flush()
            yield epoch


@torch.no_grad()
def _write_posterior(path: Path, model: nn.Module) -> None:
    arrays: dict[str, Any] = {}
    for name, layer in noisy_layers(model).items():
        posterior = layer.posterior()
        arrays[f"{name}/mean"] = posterior.mean.detach().half().cpu().numpy()
        if posterior.score is not None:
            arrays[f"{name}/score"] = posterior.score.detach().float().cpu().numpy()
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    write_atomically(path, buffer.getvalue())


def _print_summary(job: Job, model: nn.Module, dataset: Dataset) -> None:
    record = job.record
    chosen = "".join(f" {group}={name}" for group, name in record.choices.items() if name)
    print(f"Training{printable(chosen)} in {shown(job.home)}")
    print(
        f"Examples: {len(dataset.train):,} train, {len(dataset.val):,} validation, "
        f"{len(dataset.test):,} test. Device: {record.device}. Threads: {record.threads}.\n"
    )
    layers = noisy_layers(model)
    rows = [
        [name, " x ".join(map(str, layer.weight.shape)), f"{layer.weight.numel():,}"]
        for name, layer in layers.items()
    ]
    total = sum(layer.weight.numel() for layer in layers.values())
    print_table(["layer", "shape", "weights"], [*rows, ["total", "", f"{total:,}"]], left=2)
    print()

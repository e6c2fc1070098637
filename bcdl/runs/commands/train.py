"""`bcdl train`: a checkpoint, train.json and posterior.npz."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from bcdl.capture.calls import first_output
from bcdl.capture.lower import NoGraph, lower
from bcdl.data.dataset import Dataset
from bcdl.errors import BcdlError, printable, require
from bcdl.graph.program import Program
from bcdl.methods.convert import noisy_layers
from bcdl.methods.none import NoneLayer
from bcdl.methods.sharing import unshare_scales
from bcdl.runs.commands.build import build_model, seed_everything
from bcdl.runs.commands.datasets import example_of, job_dataset
from bcdl.runs.commands.loggers import logged
from bcdl.runs.config.checks import built, checked, parameters, target_of
from bcdl.runs.config.schema import OPTIONAL_GROUPS, Config, Group
from bcdl.runs.store.job import Job
from bcdl.runs.store.records import EpochRecord, TrainRecord, write_arrays
from bcdl.runs.terminal import command_line, dashed, percent, print_table, shown
from bcdl.tasks.losses import Losses
from bcdl.tasks.weighting import class_weights
from bcdl.training.elbo import fit
from bcdl.training.metrics import evaluate, evaluating
from bcdl.training.narrow import live_units
from bcdl.training.optimizer import Rule
from bcdl.training.patience import Patience
from bcdl.training.recipe import Recipe

_MOST_LINES = 40  # of epochs; a small table takes hundreds
# The default choices name no target, so that a config without them means the same.
_LINEAR, _ADAM = {"_target_": "bcdl.training.schedules.Linear"}, {"_target_": "torch.optim.AdamW"}
_TWICE = "The net ends in a {}, which the loss would apply again. Let it return logits."
_AT_CHANCE = (
    "The net does no better than a constant answer. Check that the inputs bear on the targets. If "
    "they do, raise train.epochs, or lower train.kl_weight."
)


def main(job: Job) -> float:
    error, has_graph = train(job, job_dataset(job))
    words = ["compress", *([] if has_graph else ["weights_only=true"])]
    if experiment := job.record.choices.get("experiment"):
        words += ["--config-dir", shown(job.record.config_dir)] if job.record.config_dir else []
        words.append(f"experiment={experiment}")
    print(f"\nNext: {command_line(*words, run=job.home)}")
    return error


def train(job: Job, dataset: Dataset) -> tuple[float, bool]:
    """Trains the job's net, unless that is done already. Returns its validation error, and whether
    it can have a file with its graph."""
    config = job.config
    if job.resumed and (job.folder / "checkpoint.pt").exists():
        config = replace(config, init=None)  # the checkpoint has taken its place
    model = build_model(config, dataset)
    _check_outputs(model, dataset)
    program = _graph(job, model, dataset)
    _print_summary(job, model, dataset)
    if program:  # a graph can lose each layer's inputs apart, as in the paper
        unshare_scales(model)
    live = partial(live_units, program, model) if program else None
    result = fit_into(job.folder, model, config, dataset, live)
    print()
    seconds = sum(result.epoch_seconds)
    row = [str(len(result.epochs)), f"{seconds:.1f}"]
    row += [percent(result.val_error), percent(result.test_error)]
    print_table(["epochs", "seconds", "val error", "test error"], [row], left=0)
    return result.val_error, program is not None


def losses_of(recipe: Recipe, dataset: Dataset) -> Losses:
    labels, task = dataset.train.labels, dataset.task
    assert labels is not None
    weights = class_weights(recipe.class_weights, task, dataset.outputs, labels.cpu().numpy())
    variances = labels.var(0).clamp(min=1e-30) if task.kind == "regression" else 1.0
    return Losses(
        task,
        variances,
        None if weights is None else labels.new_tensor(weights, dtype=torch.float32),
    )


@torch.no_grad()
def _check_outputs(model: nn.Module, dataset: Dataset) -> None:
    with evaluating(model):
        outputs = first_output(model, dataset.train.at_most(16).batch(slice(None))[0])
    count, shape = dataset.outputs, tuple(outputs.shape[1:])
    require(
        shape == (count,) or (shape, count) == ((), 1),
        f"The net gives outputs of shape {shape} for each example, but the data calls for "
        f"{count}. Give its last layer {count} outputs.",
    )
    softmax = count > 1 and (outputs >= 0).all() and (outputs.sum(1) - 1).abs().max() < 1e-5
    require(not (softmax and dataset.task.has_classes), _TWICE.format("softmax"))


def _graph(job: Job, model: nn.Module, dataset: Dataset) -> Program | None:
    """What a file with a graph cannot hold should be said now, not after hours of training."""
    try:
        program = lower(model, example_of(dataset), dataset.signature)
    except NoGraph as refusal:
        if job.record.command == "run" and not job.config.weights_only:
            raise
        print(f"Note: only a weights-only file will be possible. {printable(refusal)}")
        return None
    yes_or_no = dataset.task.kind in ("binary", "multilabel")
    require(not (yes_or_no and program.ends_in_sigmoid), _TWICE.format("sigmoid"))
    return program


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
    warmup = max(layer.warmup_epochs for layer in noisy_layers(model).values())
    recipe = config.train.suited_to(len(dataset.train), dataset.is_table, warmup)
    if "auto" in vars(config.train).values():
        keys = [
            f"{k}={v:g}"
            for k, v in vars(recipe).items()
            if isinstance(v, int | float) and v != getattr(config.train, k)
        ]
        print(f"To suit the data: {' '.join(f'train.{key}' for key in keys)}")
    patience = Patience(list(noisy_layers(model).values()), recipe)
    if recipe.patience and patience.first >= recipe.epochs:
        print(
            f"Note: train.patience has no effect, as it counts from epoch {patience.first}, once "
            "the method has settled. Raise train.epochs, or lower train.warmup_epochs."
        )
    progress = fit(
        model,
        dataset.train,
        dataset.val,
        recipe,
        losses=losses_of(recipe, dataset),
        rule=_rule(config.optimizer),
        schedule=built(_LINEAR | config.schedule, "schedule"),
        seed=config.seed,
        checkpoint=folder / "checkpoint.pt",
        live_units=live,
    )
    epochs = []
    for epoch in logged(progress, config, folder):
        epochs.append(epoch)
        if (recipe.epochs - len(epochs)) % -(-recipe.epochs // _MOST_LINES):
            continue
        tqdm.write(
            f"  epoch {len(epochs)}/{recipe.epochs}  loss {epoch.loss:.4f}  "
            f"KL {epoch.kl:.4g}  val error {percent(epoch.val_error)}  "
            + (f"units {dashed(epoch.units.values())}  " if epoch.units else "")
            + f"{epoch.seconds:.1f} s"
        )
    kept = patience.best([epoch.val_nll for epoch in epochs]) or len(epochs)
    if kept < len(epochs):
        print(f"Went back to epoch {kept}, whose validation loss was the lowest.")
    val, test = (evaluate(model, split, dataset.task) for split in (dataset.val, dataset.test))
    if val.at_chance and epochs:
        print(f"Note: {_AT_CHANCE}")
    # Tied layers train plainly, so the first layer may not have the method.
    method = min(noisy_layers(model).values(), key=lambda layer: isinstance(layer, NoneLayer))
    result = TrainRecord.of(
        dataset.task,
        val,
        test,
        epoch_seconds=[epoch.seconds for epoch in epochs],
        epochs=[EpochRecord(**asdict(epoch)) for epoch in epochs],
        kept_epoch=kept,
        threshold=method.threshold,
        score_name=method.score_name,
        input_shape=dataset.signature.net_shape,
        pixels=dataset.signature.pixels,
        feature_names=dataset.signature.feature_names,
        class_names=dataset.task.named(dataset.outputs),
        data_hash=dataset.fingerprint,
    )
    _write_posterior(folder / "posterior.npz", model)
    result.write(folder / "train.json")
    return result


def _rule(group: Group) -> Rule | None:
    if not group:
        return None
    target, options = target_of(_ADAM | group, "optimizer")
    for key in ("lr", "weight_decay"):
        require(key not in options, f"Give train.{key} in place of optimizer.{key}.")
    rule = partial(target, **checked(options, parameters(target), "optimizer."))
    try:
        rule([torch.zeros(1)])
    except ValueError as error:
        raise BcdlError(f"optimizer: {error}.") from error
    return rule


@torch.no_grad()
def _write_posterior(path: Path, model: nn.Module) -> None:
    arrays: dict[str, Any] = {}
    for name, layer in noisy_layers(model).items():
        posterior = layer.posterior()
        arrays[f"{name}/mean"] = posterior.mean.detach().half().cpu().numpy()
        if posterior.score is not None:
            arrays[f"{name}/score"] = posterior.score.detach().float().cpu().numpy()
    write_arrays(path, **arrays)


def _print_summary(job: Job, model: nn.Module, dataset: Dataset) -> None:
    record = job.record
    choices = record.choices | {g: None for g in OPTIONAL_GROUPS if not getattr(job.config, g)}
    chosen = "".join(f" {group}={name}" for group, name in choices.items() if name)
    print(f"Training{printable(chosen)} in {shown(job.home)}")
    print(
        f"Examples: {len(dataset.train):,} train, {len(dataset.val):,} validation, "
        f"{len(dataset.test):,} test. Device: {record.device}. Threads: {record.threads}."
        + (f" Processes: {record.processes}." if record.processes > 1 else "")
    )
    weighted = losses_of(job.config.train, dataset).weights is not None
    weights = f", with train.class_weights={job.config.train.class_weights}" if weighted else ""
    print(f"Task: {dataset.task.kind}{printable(weights)}.\n")
    layers = noisy_layers(model)
    rows = [
        [name, " x ".join(map(str, layer.weight.shape)), f"{layer.weight.numel():,}"]
        for name, layer in layers.items()
    ]
    total = sum(layer.weight.numel() for layer in layers.values())
    print_table(["layer", "shape", "weights"], [*rows, ["total", "", f"{total:,}"]], left=2)
    print()

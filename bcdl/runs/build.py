"""From a config's groups to a data set and a model, and from a run's folder back to its model."""

import pkgutil
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bcdl.data.dataset import Dataset
from bcdl.errors import BcdlError, printable, require
from bcdl.methods.convert import convert, freeze, noisy_layers
from bcdl.nets.weights import load_weights
from bcdl.runs.checks import checked, parameters
from bcdl.runs.configs import read_config
from bcdl.runs.held_out import changed_splits
from bcdl.runs.job import Job
from bcdl.runs.memory import enough_memory, smaller_net
from bcdl.runs.records import (
    TrainRecord,
)
from bcdl.runs.schema import Config, Group
from bcdl.runs.terminal import shown
from bcdl.runs.trained import trained_run
from bcdl.training.checkpoint import restore

_OTHER_DATA = (
    "Choose the data it was made for, as in data=npz data.path=FILE. "
    "For an image folder, data.size and data.channels set the shape."
)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def load_dataset(group: Group) -> Dataset:
    target, options = _target(group, "data")
    allowed = parameters(target)
    require(
        "path" not in options or "path" in allowed,
        "data.path is a key of data=npz and data=image_folder. Add one of them.",
    )
    smaller = "Lower data.size." if "size" in allowed else "Give fewer or smaller examples."
    with enough_memory(smaller):
        return target(**checked(options, allowed, "data."))


def job_dataset(job: Job) -> Dataset:
    """The job's data, on its device and in its record."""
    dataset = load_dataset(job.config.data)
    require(
        job.record.data_hash in (None, dataset.fingerprint),
        "The data has changed since this job began, so it cannot go on. "
        "Put the old data back, or start a new job.",
    )
    job.record.data_hash = dataset.fingerprint
    job.save()
    for note in changed_splits(job.config, dataset.fingerprint):
        print(f"Note: {printable(note)}")
    return dataset.to(torch.device(job.record.device or "cpu"))


def example_of(dataset: Dataset) -> Tensor:
    return dataset.train.batch(slice(0, 2))[0]


def build_model(config: Config, dataset: Dataset, prefix: str = "") -> nn.Module:
    """The converted net before training, on the data's device. `prefix` goes before its keys."""
    seed_everything(config.seed)
    with enough_memory(smaller_net(config.net, f"{prefix}net")):
        net, std = _net(config.net, dataset, f"{prefix}net")
        if config.init:
            _initialise(net, Path(config.init), dataset)
        how = {"example_input": example_of(dataset).cpu(), "legacy": config.version == 1}
        model = _converted(net, config.model, f"{prefix}model", **how)
        if std is not None and not config.init:
            for layer in noisy_layers(model).values():
                layer.draw(std)
        return model.to(dataset.train.device)


def trained_model(run: Path, dataset: Dataset) -> nn.Module:
    """Rebuilt from the run's own config, once `dataset` is known to fit it."""
    trained = TrainRecord.read(run / "train.json")
    check_fit(shown(run), trained.input_shape, trained.class_names, dataset)
    require(
        trained.pixels == dataset.signature.pixels,
        f"{shown(run)} was trained on {'uint8 pixels' if trained.pixels else 'floats'}, "
        "and this data is not scaled alike. Give data of the same type.",
    )
    if trained.data_hash != dataset.fingerprint:
        print(
            f"Note: the data has changed since {shown(run)} was trained. Errors are measured on "
            "the data as it is now, whose held-out examples may have been trained on."
        )
    config = read_config(run / "config.yaml")
    config.init = None
    model = build_model(config, dataset)
    restore(run / "checkpoint.pt", model)
    return model.eval()


def class_names(dataset: Dataset) -> list[str]:
    return list(dataset.task.named(dataset.outputs))


def check_fit(
    source: str, shape: list[int], names: list[str], dataset: Dataset, remedy: str = _OTHER_DATA
) -> None:
    """Refuses data other than the kind that the model in `source` was made for."""
    given = dataset.signature.net_shape
    require(
        tuple(shape) == given,
        f"{source} takes examples of shape {tuple(shape)}, but the data's are {given}. {remedy}",
    )
    found = class_names(dataset)
    require(
        names == found,
        f"{source} has the class names {_listed(names)}, but the data has {_listed(found)}. "
        + remedy,
    )


def _listed(names: list[str]) -> str:
    return (
        f"{printable(', '.join(names[:12]))}{', ...' if names[12:] else ''} ({len(names)} classes)"
    )


def _target(group: Group, key: str) -> tuple[Any, dict[str, Any]]:
    options = dict(group)
    name = options.pop("_target_", None)
    require(isinstance(name, str), f"{key} names no _target_. Choose one with {key}=NAME.")
    try:
        return pkgutil.resolve_name(name), options
    except (ImportError, AttributeError, ValueError) as error:
        raise BcdlError(
            f"Cannot import {key}._target_={name}: {error}. "
            "For a net in a file of your own, use net=custom net.source=file.py:Factory."
        ) from error


def _net(group: Group, dataset: Dataset, key: str) -> tuple[nn.Module, float | None]:
    target, options = _target(group, key)
    allowed = parameters(target) | parameters(_drawn)
    given = {"shape": dataset.signature.net_shape, "classes": dataset.outputs}
    for name in given:
        allowed.pop(name, None)
        require(name not in options, f"{key}.{name} comes from the data. Leave it out.")
    options = checked(options, allowed, f"{key}.")
    std = _drawn(options.pop("init_std", None))
    return target(**given, **options), std


def _drawn(init_std: float | None) -> float | None:
    require(
        init_std is None or 0 < init_std < float("inf"),
        f"net.init_std must be above 0, or null for the net's own, not {init_std}.",
    )
    return init_std


def _converted(net: nn.Module, group: Group, key: str, **how: Any) -> nn.Module:
    method, options = _target(group, key)
    own = dict(list(parameters(method).items())[1:])
    placing = {name: parameters(convert)[name] for name in ("layers", "first_layer", "per_layer")}
    options = checked(options, own | placing, f"{key}.")
    if options.get("first_layer"):
        options["first_layer"] = checked(options["first_layer"], own, f"{key}.first_layer.")
    per_layer: Mapping[str, Any] = options.get("per_layer") or {}
    options["per_layer"] = {
        name: checked(special, own, f"{key}.per_layer.{name}.")
        for name, special in per_layer.items()
    }
    return convert(net, method, **how, **options)


def _initialise(net: nn.Module, init: Path, dataset: Dataset) -> None:
    if not init.is_dir():
        load_weights(net, init)
        return
    weights = freeze(trained_model(trained_run(init, "init"), dataset), prune=False).state_dict()
    try:
        net.load_state_dict(weights)
    except RuntimeError as error:
        raise BcdlError(
            f"init={shown(init)} holds another net. "
            f"Give the net keys that stand in {shown(init / 'config.yaml')}."
        ) from error

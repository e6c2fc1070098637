"""From a config's groups to a model, and from a run's folder back to its model."""

import random
from collections.abc import Mapping
from math import sqrt
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bcdl import users_code
from bcdl.data.dataset import Dataset
from bcdl.errors import BcdlError, printable, require
from bcdl.methods.base import NoisyLayer
from bcdl.methods.convert import convert, convert_by, freeze, noisy_layers
from bcdl.methods.usage import Usage
from bcdl.nets.listening import Listening
from bcdl.nets.shapes import UNKNOWN_OUTPUTS, takes_integers
from bcdl.nets.standardised import Standardised, standardised
from bcdl.nets.weights import load_weights
from bcdl.runs.commands.datasets import EXACT_INTEGERS, check_fits, example_of
from bcdl.runs.commands.pixels import USUAL, as_typed, confirm_usual_scaling, scaled
from bcdl.runs.config.checks import checked, parameters, target_of
from bcdl.runs.config.configs import edited_sources, read_config
from bcdl.runs.config.schema import FROM_FILE, Config, Group
from bcdl.runs.store.records import JobRecord, TrainRecord
from bcdl.runs.store.sources import trained_run
from bcdl.runs.terminal import percent, shown
from bcdl.training.checkpoint import opened
from bcdl.training.metrics import evaluate


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def build_model(
    config: Config, dataset: Dataset, prefix: str = "", converted: bool = True
) -> nn.Module:
    """The net before training, on the data's device. `prefix` goes before its keys."""
    seed_everything(config.seed)
    net, std = _net(config.net, dataset, f"{prefix}net")
    loads = config.init and config.net["_target_"] != FROM_FILE
    source = _initialise(net, Path(str(config.init)), dataset) if loads else None
    stated = config.pixels or config.data.get("standardise") or config.version < 3
    if config.init and source is None and dataset.signature.pixels and not stated:
        confirm_usual_scaling(net, dataset)
    if converted:
        example = example_of(dataset).cpu()
        if dataset.front_end:
            example = Listening(nn.Identity(), dataset.front_end)(example)
        net = _converted(net, config, example, f"{prefix}model")
    if std is not None and not config.init:
        for layer in noisy_layers(net).values():
            layer.draw(std)
    if isinstance(source, Standardised | Listening):  # the net has learned that run's scaling
        source.net = net
        return source.to(dataset.train.device)
    if dataset.front_end:
        return Listening(net, dataset.front_end).to(dataset.train.device)
    asked = _standardises(config, dataset)
    return standardised(net, dataset, asked, bool(config.init)).to(dataset.train.device)


def trained_model(run: Path, dataset: Dataset) -> nn.Module:
    """Rebuilt from the run's own config, once `dataset` is known to fit it."""
    trained = TrainRecord.read(run / "train.json")
    check_fits(
        run, dataset, trained.input_shape, trained.feature_names, trained.task, trained.class_names
    )
    require(
        trained.pixels == dataset.signature.pixels,
        f"{shown(run)} was trained on {'uint8 pixels' if trained.pixels else 'floats'}, "
        "and this data is not scaled alike. Give data of the same type, or set data.pixels.",
    )
    config = read_config(run / "config.yaml")
    require(
        not trained.pixels
        or scaled(dataset, config.pixels or USUAL).signature.scaling == dataset.signature.scaling,
        f"{shown(run)} was trained with {as_typed(config.pixels)}, and this job scales pixels "
        "otherwise. Give it those keys.",
    )
    config.init = None
    model = build_model(config, dataset)
    with opened(run / "checkpoint.pt") as state:
        model.load_state_dict(state["model"])
    hashes = JobRecord.read(run / "job.json").source_hashes if (run / "job.json").exists() else {}
    if edited := edited_sources(hashes, config):
        change = f"file of {edited} has changed since {shown(run)} was trained"
        error, then = evaluate(model, dataset.val, dataset.task).error, trained.val_error
        luck = 3 * sqrt(100 * max(then, 1) / len(dataset.val))  # these may be other examples
        require(
            error <= then + luck,
            f"The {change}, and the validation error has gone from {percent(then)} to "
            f"{percent(error)}. Put the old code back, or train again.",
        )
        print(f"Note: the {change}. It runs as it is now, at {percent(error)} validation error.")
    return model.eval()


def _standardises(config: Config, dataset: Dataset) -> bool | None:
    """An array of features is standardised as a CSV is, unless the user's own net reads it."""
    asked = config.data.get("standardise", False)
    open_to_it = config.version > 1 and dataset.is_table and "source" not in config.net
    return True if asked is None and open_to_it and not config.init else asked


def _net(group: Group, dataset: Dataset, key: str) -> tuple[nn.Module, float | None]:
    target, options = target_of(group, key)
    allowed = parameters(target) | parameters(_drawn)
    given: dict[str, Any] = {"shape": dataset.net_shape, "classes": dataset.outputs}
    given |= {"spectrum": bool(dataset.front_end)} if "spectrum" in allowed else {}
    for name in given:
        allowed.pop(name, None)
        require(name not in options, f"{key}.{name} comes from the data. Leave it out.")
    options = checked(options, allowed, f"{key}.")
    std = _drawn(options.pop("init_std", None))
    require(dataset.outputs or "source" in options, UNKNOWN_OUTPUTS)
    net = target(**given, **options)
    require(
        dataset.train.integers
        or "source" not in options
        or not takes_integers(net, given["shape"]),
        f"{key}.source takes integers, such as token ids, and this data holds other values. "
        f"Give data=npz with whole numbers below {EXACT_INTEGERS:,}.",
    )
    return net, std


def _drawn(init_std: float | None) -> float | None:
    require(
        init_std is None or 0 < init_std < float("inf"),
        f"net.init_std must be above 0, or null for the net's own, not {init_std}.",
    )
    return init_std


def _converted(net: nn.Module, config: Config, example: Tensor, key: str) -> nn.Module:
    method, options = target_of(config.model, key)
    if method is NoisyLayer:
        method = _own_method(options.pop("source", None))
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
    if config.version < 3:  # as stored: version 1 spares no tied layer, and 2 may spare them all
        usage = Usage.as_defined(net) if config.version == 1 else Usage.of(net, example)
        return convert_by(usage, net, method, **options)
    return convert(net, method, example_input=example, **options)


def _own_method(source: str | None) -> type[NoisyLayer]:
    method, name, path = users_code.named(source, "model", "a subclass of bcdl.NoisyLayer")
    require(
        isinstance(method, type) and issubclass(method, NoisyLayer),
        f"{name} in {path} must be a subclass of bcdl.NoisyLayer.",
    )
    return method


def _initialise(net: nn.Module, init: Path, dataset: Dataset) -> nn.Module | None:
    """Loads the weights. Returns the model that they came from, if that is a run's."""
    if not init.is_dir():
        if where := load_weights(net, init):
            print(f"Weights: those under {printable(where)} in {shown(init)}")
        return None
    source = freeze(trained_model(trained_run(init, "init"), dataset), prune=False)
    try:
        net.load_state_dict(
            (source.net if isinstance(source, Standardised | Listening) else source).state_dict()
        )
    except RuntimeError as error:
        raise BcdlError(
            f"init={shown(init)} holds another net. "
            f"Give the net keys that stand in {shown(init / 'config.yaml')}."
        ) from error
    return source

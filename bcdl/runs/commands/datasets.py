"""A job's data set, and whether it fits a model that exists already."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import numpy as np
import torch
import yaml
from torch import Tensor

from bcdl.data import text
from bcdl.data.arrays import chunks
from bcdl.data.augment import Augmentation
from bcdl.data.dataset import Dataset
from bcdl.data.examples import Examples
from bcdl.data.inputs import read_inputs
from bcdl.errors import BcdlError, printable, require, suggest
from bcdl.graph.program import Signature
from bcdl.nets import custom
from bcdl.nets.shapes import takes_integers
from bcdl.runs.commands.held_out import kept_apart, read_splits, seen_by, write_splits
from bcdl.runs.commands.pixels import scaled
from bcdl.runs.config.checks import built, checked, parameters, target_of
from bcdl.runs.config.schema import CONF, Config, Group
from bcdl.runs.store.folders import SPLITS
from bcdl.runs.store.job import Job
from bcdl.runs.store.records import TrainRecord
from bcdl.runs.terminal import listed, shown
from bcdl.tasks import Kind

EXACT_INTEGERS = 1 << 24  # inputs are stored as float32
_OTHER_DATA = (
    "Give a model that was made for this data, or its own data, as in data=npz data.path=FILE. "
    "For a table, data.features and data.target set the columns and their order; for images, "
    "data.size and data.channels set the shape; and for sound, data.rate and data.seconds."
)


def load_dataset(config: Config) -> Dataset:
    target, options = target_of(config.data, "data")
    require(
        target is not text.load,
        "data=text needs a model's tokenizer. Use it with `bcdl compress net=hub net.name=NAME`.",
    )
    allowed = parameters(target)
    require(
        "path" not in options or "path" in allowed,
        "data.path is a key of data=csv, data=npz, data=image_folder and data=audio_folder. "
        "Add one of them.",
    )
    embeds = config.task == "embedding"
    task = {"task": None if embeds else config.task} if allowed.pop("task", None) else {}
    dataset: Dataset = target(**checked(options, allowed, "data."), **task)
    if embeds and not dataset.labelled:
        dataset = replace(dataset, task=replace(dataset.task, kind="embedding"))
    if config.task == "binary" and (dataset.task.kind, dataset.outputs) == ("classification", 2):
        dataset = replace(dataset, task=replace(dataset.task, kind="binary"), outputs=1)
    require(
        config.task in (None, dataset.task.kind),
        f"task={config.task} does not fit this data, which is for {dataset.task.kind} with "
        f"{dataset.outputs} outputs. Leave task out.",
    )
    return scaled(dataset, config.pixels)


def job_dataset(job: Job, needs_labels: bool = True) -> Dataset:
    """The job's data, on its device and in its record."""
    dataset = load_dataset(job.config)
    require(
        dataset.labelled or not needs_labels,
        f"{job.config.data.get('path')} has no y_train, and this job needs labels. Save them "
        "under that name. Inputs alone serve only `bcdl compress init=FILE`.",
    )
    dataset = _as_the_net_takes(dataset, job.config)
    if job.config.version == 1 and job.config.data.get("pixels", False) is None:
        dataset = _as_in_version_1(dataset, Path(job.config.run or job.folder, "train.json"))
    if job.config.augment and job.record.command != "eval":
        dataset = _augmented(dataset, job.config.augment)
    job.require_same_data(dataset.fingerprint)
    dataset = _held_apart(job, dataset)
    job.record.data_hash = dataset.fingerprint
    job.save()
    for note in dataset.notes:
        print(f"Note: {printable(note)}")
    return dataset.to(torch.device(job.record.device or "cpu"))


def unfamiliar_examples(config: Config, dataset: Dataset) -> Examples | None:
    """Bare inputs, or the test split of a second data set, which a model for `dataset` can take."""
    if not config.unfamiliar:
        return None
    require(
        dataset.task.kind != "regression",
        "unfamiliar compares the entropies of predicted classes, and a regression has none.",
    )
    options = dict(config.unfamiliar)
    if options.keys() == {"path"}:
        batches = read_inputs(str(options["path"]), dataset.signature)
        inputs = torch.from_numpy(np.concatenate([examples for _, examples in batches]))
        bare = Examples.whole(inputs, None, dataset.signature)
        return replace(bare, integers=dataset.test.integers).to(dataset.test.device)
    name, known = str(options.pop("name", "")), {p.stem: p for p in (CONF / "data").glob("*.yaml")}
    require(
        name in known, f"Choose the unfamiliar data with unfamiliar=NAME. {suggest(name, known)}"
    )
    group = yaml.safe_load(known[name].read_bytes()) | options
    group.pop("defaults", None)
    try:
        other = load_dataset(replace(config, data=group, task=None))
    except BcdlError as error:
        raise BcdlError(re.sub(r"\bdata(?=\.[a-z]|=)", "unfamiliar", str(error))) from error
    ours, theirs = (
        f"{'pixels' if each.pixels else 'numbers'} of shape {each.shape}"
        + (f" at {each.rate} Hz" if each.rate else "")
        + (f", named {listed(each.feature_names)}" if each.feature_names else "")
        for each in (dataset.signature, other.signature)
    )
    require(ours == theirs, f"The unfamiliar data holds {theirs}, but the model takes {ours}.")
    return replace(other.test, integers=dataset.test.integers).to(dataset.test.device)


def _held_apart(job: Job, dataset: Dataset) -> Dataset:
    config, own, makes_model = job.config, job.file(SPLITS), job.record.command != "eval"
    if makes_model and job.record.data_hash:  # it resumes, with the splits that it began with
        return kept_apart(dataset, read_splits(own) if own.exists() else {}, config)
    seen = seen_by([config.run, config.init, config.teacher.run], config, dataset, load_dataset)
    dataset = kept_apart(dataset, seen, config)
    if makes_model:
        write_splits(own, dataset, seen)
    return dataset


def _as_the_net_takes(dataset: Dataset, config: Config) -> Dataset:
    """Whole numbers may be counts, pixels or token ids. Only a user's own net can tell."""
    shape, source = dataset.signature.shape, config.net.get("source")
    if not source or "layout" not in config.data or len(shape) > 2:
        return dataset
    arrays = [split.inputs.numpy() for split in (dataset.train, dataset.val, dataset.test)]
    parts = (x[rows] for x in arrays for rows in chunks(x))
    if not all((x == np.rint(x)).all() and int(np.abs(x).max()) < EXACT_INTEGERS for x in parts):
        return dataset
    with suppress(BcdlError):  # `build_model` says what is wrong with the net
        if takes_integers(custom.build(shape, dataset.outputs, source), shape):
            return dataset.with_splits(signature=Signature(shape), integers=True)
    return dataset


def _augmented(dataset: Dataset, group: Group) -> Dataset:
    augment = built(group, "augment")
    if isinstance(augment, Augmentation):
        augment.check(dataset.signature)
    return replace(dataset, train=replace(dataset.train, augment=augment))


def example_of(dataset: Dataset) -> Tensor:
    return dataset.train.batch(slice(0, 2))[0]


def check_fits(
    source: Path | str,
    dataset: Dataset,
    shape: Sequence[int],
    features: Sequence[str],
    task: Kind,
    names: Sequence[str],
) -> None:
    """Refuses data other than the kind that the model in `source` takes and gives."""
    source, signature, given = shown(source), dataset.signature, dataset.task.named(dataset.outputs)
    if features and signature.feature_names:
        for ours, theirs in zip_longest(features, signature.feature_names, fillvalue="nothing"):
            require(
                ours == theirs,
                f"{source} takes the feature {printable(ours)} where the data has "
                f"{printable(theirs)}. Give a table with the same columns and categories.",
            )
    require(
        tuple(shape) == signature.net_shape,
        f"{source} takes examples of shape {tuple(shape)}, but the data's are "
        f"{signature.net_shape}. {_OTHER_DATA}",
    )
    require(
        not dataset.labelled or task == dataset.task.kind,
        f"{source} is for {task}, but the data was read for {dataset.task.kind}. "
        f"Add task={task}, or give other data.",
    )
    require(
        not dataset.labelled or tuple(names) == given,
        f"{source} has the {'output' if task == 'regression' else 'class'} names "
        f"{listed(names)}, but the data has {listed(given)}. {_OTHER_DATA}",
    )


def _as_in_version_1(dataset: Dataset, record: Path) -> Dataset:
    """Such a job took small whole numbers for pixels too, and its net has learned them so."""
    inputs = dataset.train.inputs
    pixels = inputs.dtype == torch.uint8 and (inputs.dim() > 2 or bool(inputs.max() > 1))
    if record.exists() and (trained := TrainRecord.read(record)).data_hash == dataset.fingerprint:
        pixels = trained.pixels
    signature = replace(dataset.signature, pixels=True)
    return dataset.with_splits(signature=signature) if pixels else dataset

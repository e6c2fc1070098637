"""`bcdl compress net=hub`: a pretrained model, and inputs that its own processor prepares."""

import inspect
from dataclasses import replace
from hashlib import sha256
from typing import Any, NamedTuple

import torch
import yaml

from bcdl.capture.calls import as_array, map_tensors
from bcdl.capture.output import Choice
from bcdl.capture.state import is_large
from bcdl.compression.data import Data
from bcdl.compression.evaluate.criterion import Scoring
from bcdl.data import processed, text
from bcdl.data.given import spooled
from bcdl.data.processed import Batch
from bcdl.errors import printable, require
from bcdl.nets.hub import require_transformers
from bcdl.progress import progress
from bcdl.runs.config.checks import built, checked, parameters, target_of
from bcdl.runs.config.schema import CONF, Config, Teacher
from bcdl.runs.store.job import Job
from bcdl.tasks import Kind
from bcdl.tasks.check import CALIBRATION, GIVEN

# What each choice of `data` gives, by the names that models have for their main input.
_INPUTS = {
    "text": ("input_ids",),
    "image_folder": ("pixel_values",),
    "audio_folder": ("input_features", "input_values"),
}
_HELD_OUT = 1 / 8
_LONGEST_ANSWER = 128  # tokens
_KINDS: dict[str, Kind] = {"regression": "regression", "multi_label_classification": "multilabel"}


class Prepared(NamedTuple):
    model: torch.nn.Module
    example: Batch
    data: Data
    scoring: Scoring
    output: Choice | None
    attachments: dict[str, bytes]


def net(name: str | None) -> str:
    require(name, "Name the model, as in net.name=distilbert/distilgpt2, or give its folder.")
    return str(name)


def prepare(job: Job, tunes: bool) -> Prepared:
    config = job.config
    name, medium, source = built(config.net, "net"), *_source(config)
    require_transformers("net=hub")
    from bcdl.nets.hub.pretrained import load
    from bcdl.nets.hub.stored import quietly

    pretrained = load(name, config.task == "embedding", pools=config.output is None)
    model, processor, pooling, attachments = pretrained
    require(
        not (config.runtime and pretrained.prompt),
        f"sentence-transformers puts {pretrained.prompt!r} before each text of {name}, which "
        f"runtime={config.runtime} would not. In a copy of its folder, set default_prompt_name to "
        "null in config_sentence_transformers.json, and put that before each text yourself.",
    )
    fitting = [key for key, inputs in _INPUTS.items() if model.main_input_name in inputs]
    require(
        medium in fitting,
        f"{name} takes {model.main_input_name}, which data={medium} does not give. "
        + (f"Use data={fitting[0]}." if fitting else "Pass its inputs to bcdl.compress."),
    )
    require(
        not (config.runtime == "onnx" and model.config.is_encoder_decoder),
        f"{name} is an encoder-decoder, whose generation is more than one graph. Leave runtime "
        "out, and export it with format=transformers.",
    )
    output: Choice | None = config.output
    pools = pooling is not None
    if output is None:
        output = pooling or ("logits" if model.can_generate() else None)
    print(f"Model: {type(model).__name__}" + f", giving {pooling}" * pools)

    device = torch.device(job.record.device or "cpu")
    if model.config.is_encoder_decoder or not is_large(model):  # or else it is paged
        model.to(device)
    with quietly():
        batches, labels = _batches(model, processor, medium, source, pools)
    _require_same_data(job, batches)
    if "use_cache" in inspect.signature(model.forward).parameters:
        batches = [batch | {"use_cache": False} for batch in batches]
    example = map_tensors(lambda x: x[:2].to(device), batches[len(batches) // 2])
    given = zip(batches, torch.tensor(labels).split(1), strict=True) if labels else batches
    examples = spooled("data", given, example, model, labelled=bool(labels), any_shape=True)
    data = Data(*examples.hold_out(_HELD_OUT), GIVEN if labels else CALIBRATION, tunes)
    print(
        f"Data: {len(examples):,} examples{', with labels' * bool(labels)}"
        f"{', some of several lines' * (pools and medium == 'text')}. The check holds out "
        f"{len(data.val):,}. Of larger data a sample is drawn, whose size data.limit sets."
    )

    scoring = Scoring(config.task, metric=config.metric)
    if pools:
        scoring = replace(scoring, kind=config.task or "embedding")
    elif "Classification" in type(model).__name__ and config.output is None:
        names = tuple(printable(label) for _, label in sorted(model.config.id2label.items()))
        kind = config.task or _KINDS.get(model.config.problem_type)
        scoring = replace(
            scoring, kind=kind, names=names if len(set(names)) == len(names) > 1 else ()
        )
    return Prepared(model, example, data, scoring, output, attachments)


def _source(config: Config) -> tuple[str, Any]:
    """The choice of `data`, and its text or files. It finds mistakes before any download."""
    for key in ("run", "init", "pixels", "augment"):
        require(
            not getattr(config, key), f"net=hub brings its weights and inputs. Leave {key} out."
        )
    require(config.teacher == Teacher(), "With net=hub, the model is its own teacher.")
    medium = str(config.data.get("_target_")).removeprefix("bcdl.data.").removesuffix(".load")
    require(medium in _INPUTS, f"net=hub needs data={', data='.join(_INPUTS)}, with data.path.")
    if medium == "text":
        return medium, built(config.data, "data")
    target, options = target_of(config.data, "data")
    options = checked(options, parameters(target), "data.")
    usual = yaml.safe_load((CONF / f"data/{medium}.yaml").read_bytes())
    for key in options.keys() - {"path", "limit"}:
        message = (
            f"With net=hub, a folder takes only data.path and data.limit. Leave data.{key} out."
        )
        require(options[key] == usual.get(key), message)
    require((options["limit"] or 2) > 1, "data.limit must be 2 or more.")
    return medium, _medium(medium).files(options["path"], options["limit"])


def _medium(name: str) -> processed.Medium:
    return processed.IMAGES if name == "image_folder" else processed.SOUNDS


def _batches(
    model: Any, processor: Any, medium: str, source: Any, embeds: bool
) -> tuple[list[Batch], Any]:
    """With the class of each, if they are single files that have labels."""
    config, labels = model.config, None
    if isinstance(source, text.Text):
        runs_on = model.can_generate() and not config.is_encoder_decoder
        batches = list(source.windows(processor) if runs_on else source.lines(processor, embeds))
    else:
        files = progress(source, "Reading", unit="file")
        batches = [dict(_medium(medium).process(processor, file)) for file in files]
        if "Classification" in type(model).__name__:
            labels = processed.labels_of(source, config.id2label)
        if config.is_encoder_decoder:
            batches = list(processed.joined(batches))
    if config.is_encoder_decoder and model.can_generate():
        longest = min(_LONGEST_ANSWER, getattr(config, "max_target_positions", _LONGEST_ANSWER))
        turns = progress(batches, "Generating", unit="batch")
        batches = [processed.with_answers(model, batch, longest) for batch in turns]
    return batches, labels


def _require_same_data(job: Job, batches: list[Batch]) -> None:
    digest = sha256()
    for batch in batches:
        digest.update(as_array(next(iter(batch.values()))).tobytes())
    job.require_same_data(fingerprint := digest.hexdigest()[:16])
    job.record.data_hash = fingerprint
    job.save()

"""What a file carries of a model besides its weights, and building the model from that."""

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers
import torch
import transformers

from bcdl.errors import require
from bcdl.nets.hub.files import at_hand, optional
from bcdl.nets.hub.folder import DATA, TEMPLATES

CONFIG, GENERATION = "config.json", "generation_config.json"
_NO_LIMIT = 1 << 30  # tokens


def attachments_of(model: Any, processor: Any) -> dict[str, bytes]:
    """The files of `save_pretrained`, less the weights and any local path."""
    require(
        isinstance(model, transformers.PreTrainedModel) and hasattr(processor, "save_pretrained"),
        "processor takes the tokenizer or processor of a model of transformers.",
    )
    config, processor = copy.deepcopy(model.config), _as_published(copy.deepcopy(processor))
    config.architectures = [type(model).__name__]
    if getattr(processor, "is_fast", False) and model.main_input_name == "input_ids":
        # tokenizer.json keeps the last call's settings, which then serve without transformers.
        whole = model.can_generate()
        longest = None if whole else longest_text(model, processor)
        pads = bool(processor.pad_token) and not whole
        processor([""], padding=pads, truncation=not whole, max_length=longest)
    with TemporaryDirectory() as folder, quietly():
        config.save_pretrained(folder)
        processor.save_pretrained(folder)
        paths = sorted(Path(folder).iterdir())
        files = {path.name: path.read_bytes() for path in paths if path.suffix in DATA}
        for path in sorted(Path(folder, TEMPLATES).glob("*.jinja")):
            files[f"{TEMPLATES}.{path.name}"] = path.read_bytes()
    if model.can_generate():  # its own save_pretrained refuses settings that many models have
        files[GENERATION] = model.generation_config.to_json_string().encode()
    return {
        name: json.dumps(_plain(json.loads(content))).encode() if "config.json" in name else content
        for name, content in files.items()
    }


def longest_text(model: Any, tokenizer: Any) -> int:
    positions = getattr(model.config, "max_position_embeddings", None) or _NO_LIMIT
    for name, table in model.named_modules():  # RoBERTa's positions start after its padding's
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None):
            positions -= table.padding_idx + 1
            break
    return min(tokenizer.model_max_length, positions if positions > 0 else _NO_LIMIT)


def _plain(values: Any) -> Any:
    """Without the keys that name a place: a folder, or code that transformers would fetch."""
    if not isinstance(values, dict):
        return values
    places = ("auto_map", "name_or_path", "_implementation", "_implementation_internal", "_file")
    return {key: _plain(x) for key, x in values.items() if not str(key).endswith(places)}


def configured(values: dict[str, Any]) -> Any:
    kind = str(values.get("model_type"))
    require(
        kind in list(transformers.CONFIG_MAPPING),
        f"transformers {transformers.__version__} holds no model of the type {kind}. Upgrade it.",
    )
    # timm would take hf-hub:NAME for a place to fetch from.
    require(":" not in str(values.get("architecture")), "The config names another model's place.")
    return transformers.CONFIG_MAPPING[kind].from_dict(_plain(values))


def class_of(config: Any) -> Any:
    name = (config.architectures or [""])[0]
    found = getattr(transformers, name, None)
    require(
        isinstance(found, type) and issubclass(found, transformers.PreTrainedModel),
        f"transformers {transformers.__version__} has no model class {name}, and bcdl runs no "
        "code from elsewhere. Upgrade transformers, or build the model yourself.",
    )
    return found


def built(attachments: Mapping[str, bytes], dtype: torch.dtype) -> Any:
    """The model, with random weights."""
    config, usual = configured(json.loads(attachments[CONFIG])), torch.get_default_dtype()
    torch.set_default_dtype(dtype)  # a cast afterwards would also round its rotary frequencies
    try:
        with torch.random.fork_rng([]), quietly():
            model = class_of(config)(config)
    finally:
        torch.set_default_dtype(usual)
    if GENERATION in attachments:
        # Or else transformers 4 looks for changes since it made them from the config.
        settings = json.loads(attachments[GENERATION]) | {"_from_model_config": False}
        model.generation_config = transformers.GenerationConfig.from_dict(settings)
    return model


def processor_at(name: str, main_input: str) -> Any:
    auto: Any = transformers.AutoProcessor
    if main_input == "input_ids":
        auto = transformers.AutoTokenizer
    elif main_input != "pixel_values" and not optional(name, "tokenizer_config.json"):
        auto = transformers.AutoFeatureExtractor  # as a classifier of sounds has no tokenizer
    with quietly():
        return _as_published(auto.from_pretrained(name, trust_remote_code=False))


def _as_published(processor: Any) -> Any:
    """transformers 5 gives a GPT2Tokenizer GPT-2's way to split a text, whatever its tokenizer.json
    says. SmolLM was trained with one that sets digits apart first."""
    is_gpt2 = type(processor).__name__ == "GPT2Tokenizer" and processor.is_fast
    if is_gpt2 and (own := at_hand(processor.name_or_path, "tokenizer.json")):
        published = tokenizers.Tokenizer.from_buffer(own).pre_tokenizer
        if isinstance(published, tokenizers.pre_tokenizers.Sequence):
            processor.backend_tokenizer.pre_tokenizer = published
    return processor


@contextmanager
def quietly() -> Iterator[None]:
    """Without the notes and bars of transformers, whose faults are checked here."""
    logging = transformers.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()

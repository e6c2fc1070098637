"""Loading a model with its tokenizer or processor."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import transformers
from tokenizers import normalizers

from bcdl.errors import BcdlError, require
from bcdl.nets.hub.files import config_of
from bcdl.nets.hub.folder import OPTIONS, PROMPTS
from bcdl.nets.hub.pooling import Pooling, pooling_of, sentence_files
from bcdl.nets.hub.stored import (
    attachments_of,
    class_of,
    configured,
    longest_text,
    processor_at,
    quietly,
)

_OTHERWISE = "Upgrade transformers, or build the model yourself and pass it to bcdl.compress."


class Pretrained(NamedTuple):
    model: Any
    processor: Any  # a tokenizer, for text
    pooling: Pooling | None  # if it is to give embeddings
    attachments: dict[str, bytes]

    @property
    def prompt(self) -> str:
        """What sentence-transformers puts before each text unasked."""
        options = json.loads(self.attachments.get(PROMPTS, "{}"))
        return (options.get("prompts") or {}).get(options.get("default_prompt_name")) or ""


def load(name: str, embeds: bool = False, pools: bool = True) -> Pretrained:
    """A model of sentence-transformers gives embeddings unasked. Unless it `pools`, the caller
    takes an output of the model's own."""
    described, sentences = config_of(name), sentence_files(name)
    require(
        "quantization_config" not in described,
        f"{name} is quantised already. Give the model that it was made from.",
    )
    kind = described.get("model_type")
    require(
        kind in (None, *transformers.CONFIG_MAPPING),
        f"{name} is of the type {kind}, which transformers {transformers.__version__} does not "
        f"hold, and bcdl runs no code from the Hub. {_OTHERWISE}",
    )
    # A model that transformers has since taken in may still name its code, under the same class.
    for auto, code in described.get("auto_map", {}).items():
        require(
            not auto.startswith("AutoModel") or hasattr(transformers, str(code).split(".")[-1]),
            f"{name} is built by its own {code}, and bcdl runs no code from the Hub. {_OTHERWISE}",
        )
    pooling = pooling_of(name, sentences) if embeds or sentences else None
    with _loading(f"the model of {name}"):
        found = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config = configured(found.to_dict())
        model, faults = _class(config, pooling).from_pretrained(
            name, config=config, dtype="auto", trust_remote_code=False, output_loading_info=True
        )
    # Pooling never reads the pooler, which many checkpoints leave out.
    pooling = pooling if pools else None
    missing = sorted(key for key in faults["missing_keys"] if not (pooling and "pooler" in key))
    require(
        not missing,
        f"{name} has no weights for {', '.join(missing[:3])}, so {type(model).__name__} would "
        f"draw them at random. {_OTHERWISE}",
    )
    with _loading(f"the tokenizer or processor of {name}"):
        processor = processor_at(name, model.main_input_name)
    if model.main_input_name == "input_ids":
        require(  # transformers 5 makes an empty one where it finds no files
            len(processor) > len(processor.all_special_tokens) + 1,
            f"{name} holds no tokenizer. Save one beside the model, with save_pretrained.",
        )
        options = json.loads(sentences.get(OPTIONS, "{}"))
        processor.model_max_length = options.get("max_seq_length") or processor.model_max_length
        processor.model_max_length = longest_text(model, processor)
        if options.get("do_lower_case"):
            with _loading(f"the tokenizer of {name}"):
                _lower_case(processor.backend_tokenizer)
        if pooling and not processor.pad_token:  # the mask hides it
            processor.pad_token = processor.eos_token
    attached = {file.replace("/", "."): x for file, x in sentences.items() if pooling}
    return Pretrained(model.eval(), processor, pooling, attachments_of(model, processor) | attached)


def _lower_case(tokenizer: Any) -> None:
    """sentence-transformers does it before the tokenizer, which here has to do it itself."""
    others = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])


def _class(config: Any, pooling: Pooling | None) -> Any:
    if pooling:
        require(not config.is_encoder_decoder, "an encoder-decoder gives no embeddings here")
        return transformers.AutoModel
    if config.model_type == "timm_wrapper" and not config.architectures and config.num_labels:
        return transformers.AutoModelForImageClassification
    return class_of(config) if config.architectures else transformers.AutoModel


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        with quietly():
            yield
    except Exception as error:  # a damaged or unusual model can raise nearly anything
        cause = " ".join(str(error).strip().split("\n\n")[0].split())
        raise BcdlError(f"Cannot load {what}: {cause}") from error

"""A tokenizer.json as llama.cpp's vocabulary.

llama.cpp has its ways to split a text built in, by name. So a tokenizer is taken only if it is one
of those, step for step.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gguf
from gguf import TokenType

from bcdl.errors import require

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_CASED = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s|"
_TEKKEN = _CASED % ("*", "+") + _CASED % ("+", "*") + r"\p{N}" + _REST.replace(r"\n]*", r"\n/]*")
_WHOLE = "words of the vocabulary are not merged"
# By a tokenizer's steps: llama.cpp's name for it, or for SentencePiece's, whether a space is added.
_OF_BYTES = {
    ("ByteLevel with regex",): "gpt-2",
    ("Digits", "ByteLevel with regex"): "smollm",
    (_WORDS + r"|\p{N}{1,3}" + _REST, "ByteLevel", _WHOLE): "llama-bpe",
    (_WORDS + r"|\p{N}" + _REST, "ByteLevel"): "qwen2",
    ("NFC", _WORDS + r"|\p{N}" + _REST, "ByteLevel"): "qwen2",
    (_TEKKEN, "ByteLevel", _WHOLE): "tekken",
}
_OF_PIECES = {
    ("Prepend ▁", "Replace ▁", "byte fallback"): True,
    ("Prepend ▁", "Metaspace ▁", "byte fallback"): True,
    ("Replace ▁", "byte fallback"): False,
    ("Metaspace ▁", "byte fallback"): False,
}
_TEMPLATE = re.compile(r"(?:chat_template|additional_chat_templates\.(.+))\.jinja")
_BYTE = re.compile("<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class Vocabulary:
    steps: tuple[str, ...]
    tokens: list[str]
    kinds: list[TokenType]
    merges: list[tuple[str, str]]
    special: dict[str, int]  # by llama.cpp's names for them, such as bos
    around: tuple[bool, bool]  # whether a text gets bos, and eos
    template: Any

    @classmethod
    def of(cls, files: Mapping[str, bytes], config: dict[str, Any]) -> "Vocabulary":
        require("tokenizer.json" in files, "GGUF needs a fast tokenizer, with a tokenizer.json.")
        described, options, generation = (
            json.loads(files.get(f"{name}.json", "{}"))
            for name in ("tokenizer", "tokenizer_config", "generation_config")
        )
        model, added, steps = described["model"], described["added_tokens"], _steps(described)
        require(
            model["type"] == "BPE" and steps in _OF_BYTES | _OF_PIECES,
            f"This tokenizer is a {model['type']} with the steps {', '.join(steps) or 'none'}. "
            "GGUF is written for the BPE of GPT-2, SmolLM, Llama 2 and 3, Mistral and Qwen.",
        )
        ids = model["vocab"] | {token["content"]: token["id"] for token in added}
        size = config["vocab_size"]
        require(
            max(ids.values()) < size,
            f"The tokenizer has {max(ids.values()) + 1:,} tokens, and the model only {size:,}.",
        )
        tokens, kinds = [f"[PAD{n}]" for n in range(size)], [TokenType.UNUSED] * size
        for token, n in ids.items():
            is_byte = steps in _OF_PIECES and _BYTE.fullmatch(token)
            tokens[n], kinds[n] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
        for token in added:
            odd = [key for key in ("lstrip", "rstrip", "single_word") if token.get(key)]
            require(not odd, f"The token {token['content']!r} has {odd}, which llama.cpp ignores.")
            kinds[token["id"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
        merges = [(left, right) for left, right in pairs]

        before, after = ([ids[token] for token in side] for side in _around(described))
        special = _special(ids, options, generation, config)
        special |= {"bos": before[0]} if before else {}
        require(
            len(before) < 2 and after in ([], [special.get("eos")]),
            "This tokenizer puts other tokens around a text than llama.cpp can: bos and eos.",
        )
        template = _templates(files) or options.get("chat_template")
        self = cls(steps, tokens, kinds, merges, special, (bool(before), bool(after)), template)
        require(
            steps in _OF_BYTES or self._merges_as_sentencepiece(),
            "This tokenizer falls back on bytes, but has other merges or bytes than SentencePiece "
            "has, so llama.cpp would give other tokens.",
        )
        return self

    def _merges_as_sentencepiece(self) -> bool:
        """That joins any two pieces which make a third."""
        pieces = {x for x, k in zip(self.tokens, self.kinds, strict=True) if k == TokenType.NORMAL}
        halves = ((piece[:n], piece[n:]) for piece in pieces for n in range(1, len(piece)))
        joined = set(filter(pieces.issuperset, halves))
        return self.kinds.count(TokenType.BYTE) == 256 and joined <= set(self.merges)

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.kinds)
        if self.steps in _OF_BYTES:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(_OF_BYTES[self.steps])
            writer.add_token_merges([" ".join(pair) for pair in self.merges])
        else:  # the piece with the highest score is made first
            ranks = {"".join(pair): n for n, pair in reversed(list(enumerate(self.merges)))}
            writer.add_tokenizer_model("llama")
            writer.add_token_scores([-float(ranks.get(x, len(self.merges))) for x in self.tokens])
            writer.add_add_space_prefix(_OF_PIECES[self.steps])
        for name, number in self.special.items():
            getattr(writer, f"add_{name}_token_id")(number)
        writer.add_add_bos_token(self.around[0])
        writer.add_add_eos_token(self.around[1])
        if self.template:
            writer.add_chat_template(self.template)


def _templates(files: Mapping[str, bytes]) -> list[dict[str, str]]:
    return [
        {"name": found[1] or "default", "template": content.decode()}
        for name, content in files.items()
        if (found := _TEMPLATE.fullmatch(name))
    ]


def _flat(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    if part and part["type"] == "Sequence":
        (members,) = (value for value in part.values() if isinstance(value, list))
        return [step for member in members for step in _flat(member)]
    return [part] if part else []


def _steps(described: dict[str, Any]) -> tuple[str, ...]:
    """In words. A step with options that llama.cpp lacks is spelled out, and so matches none."""
    steps = []
    for step in _flat(described["normalizer"]) + _flat(described["pre_tokenizer"]):
        match step:
            case {"type": "NFC"} | {"type": "Digits", "individual_digits": True}:
                steps.append(step["type"])
            case {"type": "ByteLevel", "add_prefix_space": False}:
                steps.append("ByteLevel" + " with regex" * step.get("use_regex", True))
            case {"pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}:
                steps.append(regex)
            case {"type": "Prepend", "prepend": "▁"}:
                steps.append("Prepend ▁")
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                steps.append("Replace ▁")
            case {"type": "Metaspace", "replacement": "▁", "split": False}:
                steps += ["Prepend ▁"] * (step["prepend_scheme"] != "never") + ["Metaspace ▁"]
            case _:
                steps.append(json.dumps(step))
    flags = {"byte_fallback": "byte fallback", "ignore_merges": _WHOLE}
    flags |= {key: key for key in ("continuing_subword_prefix", "end_of_word_suffix", "dropout")}
    return (*steps, *(words for key, words in flags.items() if described["model"].get(key)))


def _around(described: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The tokens that go before a text, and after it."""
    sides: tuple[list[str], list[str]] = [], []
    for step in _flat(described["post_processor"]):
        known = step["type"] in ("ByteLevel", "TemplateProcessing")
        require(known, f"GGUF is not written for a tokenizer that ends in {step['type']}.")
        side = sides[0]
        for item in step.get("single", ()):
            if "Sequence" in item:
                side = sides[1]
            else:
                side += step["special_tokens"][item["SpecialToken"]["id"]]["tokens"]
    return sides


def _special(
    ids: Mapping[str, int], options: dict[str, Any], *configs: dict[str, Any]
) -> dict[str, int]:
    """The tokenizer's own come first. A chat model may stop at further tokens."""
    special: dict[str, int] = {}
    for name in ("bos", "eos", "unk", "pad"):
        token = options.get(f"{name}_token")
        found = [ids.get(token["content"] if isinstance(token, dict) else token or "")]
        for given in (config.get(f"{name}_token_id") for config in configs):
            found += given if isinstance(given, list) else [given]
        valid = dict.fromkeys(n for n in found if n is not None and 0 <= n <= max(ids.values()))
        special |= dict(
            zip(("eos", "eot", "eom") if name == "eos" else [name], valid, strict=False)
        )
    return special

"""A text file without labels, through a model's tokenizer."""

from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch
from pydantic import PositiveInt
from torch import Tensor

from bcdl.errors import BcdlError, require

_TOKENS = 1 << 14  # that are read, unless `limit` says otherwise; more add little but time
_LENGTH, _BATCH = 512, 32
_FEWEST = 16  # examples, so that some can be held out
# Every so many examples are a paragraph, of these shares of the greatest length in turn.
_PARAGRAPH, _SHARES = 16, (1, 0.25, 0.75, 0.5)


class Text(NamedTuple):
    path: Path
    content: str
    length: int
    limit: int | None
    pairs: bool

    def lines(self, tokenizer: Any, joins: bool = False) -> Iterator[dict[str, Tensor]]:
        """Padded batches of a random choice of the lines. If it `joins` some into paragraphs,
        a model that is fitted to short lines keeps what it needs for longer texts."""
        lines = {n: x.strip() for n, x in enumerate(self.content.split("\n"), 1) if x.strip()}
        for number, line in lines.items() if self.pairs else ():
            message = (
                f"Line {number} of {self.path} must hold two texts and one tab, for data.pairs."
            )
            require(line.count("\t") == 1, message)
        require(
            len(distinct := list(dict.fromkeys(lines.values()))) >= _FEWEST,
            f"{self.path} has {len(distinct)} different lines, and this model takes one example a "
            f"line. Give at least {_FEWEST}, and best some hundreds.",
        )
        length, chosen, tokens = min(self.length, tokenizer.model_max_length), [], 0
        drawn, shares = iter(Random(0).sample(distinct, len(distinct))), cycle(_SHARES)
        for number, line in enumerate(drawn, 1):
            if joins and not self.pairs and not number % _PARAGRAPH:
                line = _continued(line, drawn, tokenizer, next(shares) * length)
            parts = line.split("\t") if self.pairs else [line]
            chosen.append(tokenizer(*parts, truncation=True, max_length=length))
            tokens += len(chosen[-1]["input_ids"])
            if len(chosen) == self.limit or (not self.limit and tokens >= _TOKENS):
                break
        chosen.sort(key=lambda each: len(each["input_ids"]))
        size = _BATCH if tokenizer.pad_token else 1
        for start in range(0, len(chosen), size):
            yield dict(tokenizer.pad(chosen[start : start + size], size > 1, return_tensors="pt"))

    def windows(self, tokenizer: Any) -> Iterator[dict[str, Tensor]]:
        """Of running text, spread over all of it. Each starts as the tokenizer starts a text."""
        tokens = tokenizer(self.content, verbose=False)["input_ids"]
        start = tokens[:1] if tokens[:1] == [tokenizer.bos_token_id] else []
        length = min(self.length, tokenizer.model_max_length, len(tokens) // _FEWEST)
        require(
            length >= min(self.length, _FEWEST),
            f"{self.path} has only {len(tokens):,} tokens. Give at least {_FEWEST**2}, and best "
            "some tens of thousands.",
        )
        step = length - len(start)
        places = range(len(start), len(tokens) - step + 1, step)
        count = min(self.limit or max(_TOKENS // length, _FEWEST), len(places))
        for place in sorted(Random(0).sample(places, count)):
            window = torch.tensor([start + tokens[place : place + step]])
            yield {"input_ids": window, "attention_mask": torch.ones_like(window)}


def _continued(text: str, lines: Iterator[str], tokenizer: Any, length: float) -> str:
    while len(tokenizer(text, verbose=False)["input_ids"]) < length and (more := next(lines, "")):
        text = f"{text} {more}"
    return text


def load(
    path: str | Path | None,
    length: int = _LENGTH,
    limit: PositiveInt | None = None,
    pairs: bool = False,
) -> Text:
    if path is None or not (file := Path(path).expanduser()).is_file():
        raise BcdlError(f"There is no file {path or 'given'}. Set data.path=FILE, of plain text.")
    require(length > 1, "data.length must be 2 or more tokens.")
    require((limit or 2) > 1, "data.limit must be 2 or more.")
    try:
        content = file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BcdlError(f"{file} is no text in UTF-8: {error}. Save it as that.") from error
    require("\0" not in content, f"{file} is no text in UTF-8, as it holds zero bytes.")
    return Text(file, content, length, limit, pairs)

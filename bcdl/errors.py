"""Errors that a user can act on. The command line prints these without a traceback."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

# What moves the cursor, ends a line or reverses the text after it. Joiners are part of words.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class BcdlError(ValueError):
    """A mistake in the input. The message names the cause and the remedy."""


class FormatError(BcdlError):
    """A `.bcdl` file that is damaged, past the format's limits, or from a newer version."""


class WorseError(BcdlError):
    """A file that is much worse than its model, or an export that is much worse than its file.
    `allow_worse` accepts one.

    Attributes:
        model: The result all the same, so that no work is lost.
    """

    def __init__(self, message: str, model: Any = None) -> None:
        super().__init__(message)
        self.model = model


def require(condition: object, message: str) -> None:
    if not condition:
        raise BcdlError(message)


def suggest(word: str, known: Iterable[str]) -> str:
    """The sentence that follows "unknown <word>": the near miss, or else every choice."""
    choices = sorted(known)
    near = get_close_matches(word, choices, n=1)
    return f"Did you mean {near[0]}?" if near else f"Choose from: {', '.join(choices)}."


def printable(text: object) -> str:
    """A user's text for the terminal: one line, with control characters written as escapes."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text))

"""Paths as a report shows them: it is passed around, and must not say where files lie."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from bcdl.runs.config.request import key_of
from bcdl.runs.config.schema import PATHS

# The folders of any other absolute path, in a message.
_FOLDERS = re.compile(r"""(?<![^\s'"=(\[,])(?:[A-Za-z]:|~)?[/\\](?:[^\s'",/\\]*[/\\])+""")


class Portable:
    """Cuts each path to its last name, or to as many as tell it from the other `paths`."""

    def __init__(self, paths: Iterable[str]) -> None:
        parts = {path: Path(path).parts[1:] for path in paths}
        self.short = {}
        for path, own in parts.items():
            rivals = {*parts.values()} - {own}
            tails = (own[-n:] for n in range(1, len(own)))
            tail = next((t for t in tails if all(r[-len(t) :] != t for r in rivals)), own)
            self.short[path] = "/".join(tail)

    def text(self, text: str) -> str:
        for path in sorted(filter(self.short.get, self.short), key=len, reverse=True):
            text = text.replace(path, self.short[path])
        return _FOLDERS.sub("", text)

    def override(self, typed: str) -> str:
        """A path may be typed in quotes, and from the home or the working folder."""
        key, equals, value = typed.partition("=")
        if equals and key_of(typed) in PATHS:
            path = value.strip("'")
            return f"{key}={self.short.get(path) or Path(path).name or path}"
        return self.text(typed)

    def values(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.values(each) for key, each in value.items()}
        if isinstance(value, list):
            return [*map(self.values, value)]
        return self.short.get(value, value) if isinstance(value, str) else value


def paths_in(value: Any) -> Iterator[str]:
    """The absolute ones, among a config's values."""
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from paths_in(each)
    elif isinstance(value, str) and Path(value).is_absolute():
        yield value

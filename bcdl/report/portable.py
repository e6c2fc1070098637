"""Paths as a report shows them: it is passed around, and must not say where files lie."""

import re
from collections.abc import Iterable
from pathlib import Path

from bcdl.runs.config.line import key_of
from bcdl.runs.config.schema import PATHS

# The folders of any other absolute path, in a message.
_FOLDERS = re.compile(r"""(?<![^\s'"=(\[,])(?:[A-Za-z]:|~)?[/\\](?:[^\s'",/\\]*[/\\])+""")


class Portable:
    """Cuts each absolute path to its last name, or to as many as tell it from the other `paths`."""

    def __init__(self, paths: Iterable[str]) -> None:
        parts = {path: Path(path).parts[1:] for path in paths if Path(path).is_absolute()}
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

"""Users' names and values in messages."""

import re
from collections.abc import Iterable


def words(name: str) -> list[str]:
    """In lower case, from snake_case, CamelCase or a phrase."""
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def listed(values: Iterable[object], most: int = 5) -> str:
    """The first few, quoted, so that spaces and control characters show."""
    texts = [*map(str, values)]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return (", ".join(repr(text[:80]) for text in texts[:most]) or "none") + rest

"""Users' names and values in messages."""

from collections.abc import Iterable


def listed(values: Iterable[object], most: int = 5) -> str:
    """The first few, quoted, so that spaces and control characters show."""
    texts = [*map(str, values)]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return (", ".join(repr(text[:80]) for text in texts[:most]) or "none") + rest

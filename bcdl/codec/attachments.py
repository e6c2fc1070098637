"""Named files that travel in a weights-only file, such as a config, a tokenizer or a graph."""

import re
import zlib
from collections.abc import Mapping
from functools import lru_cache

from bcdl.codec.coder import Coder
from bcdl.codec.text import Names
from bcdl.errors import BcdlError, require
from bcdl.graph.limits import within

MAX_ATTACHMENTS = 1 << 8
MAX_ATTACHED_BYTES = 1 << 28
# An export writes these into a folder. Windows takes NUL.txt for a device, and drops a last dot.
_PLAIN = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)(\.|$))\w([\w.-]{0,126}\w)?", re.A | re.I)


def code(coder: Coder, name: Names, attachments: Mapping[str, bytes]) -> dict[str, bytes]:
    """A reader passes none."""
    count = within("attachments", coder.natural("attachments", len(attachments)), MAX_ATTACHMENTS)
    coded: dict[str, bytes] = {}
    total = 0
    for given, content in attachments.items() or [("", b"")] * count:
        title = name(given)
        require(_PLAIN.fullmatch(title), f"an attachment's name is no plain file name: {title!r}")
        require(title.lower() not in map(str.lower, coded), "an attachment's name stands twice")
        length = coder.natural("attached bytes", len(content))
        total = within("attached bytes", total + length, MAX_ATTACHED_BYTES)
        block = coder.block(_deflated(content) if coder.writes else b"")
        coded[title] = content if coder.writes else inflated(block, length, "an attachment")
    return coded


@lru_cache(16)  # a search for a size encodes the same ones many times
def _deflated(content: bytes) -> bytes:
    return zlib.compress(content, 9)


def inflated(block: memoryview | bytes, length: int, what: str) -> bytes:
    """One zlib stream, which takes no more memory than its stated length."""
    inflater = zlib.decompressobj()
    try:
        content = inflater.decompress(block, length + 1)
    except zlib.error as error:
        raise BcdlError(f"{what} cannot be unpacked") from error
    whole = len(content) == length and inflater.eof and not inflater.unused_data
    require(whole, f"{what} has another length than the file states")
    return content

"""Numbers, arrays and text as C source."""

import string

import numpy as np

from bcdl.errors import require
from bcdl.graph.weights import Array

_MAX_STRING_BYTES = 4095  # the longest literal that C99 promises to compile
# No quote or backslash, no "?" (trigraphs), and no "*" or "/" (comments).
_PLAIN = frozenset((string.ascii_letters + string.digits + " _-+.,:()=<>%#[]'&").encode())


def real(value: float) -> str:
    """The shortest literal that gives back the same float32."""
    digits = str(np.float32(value))
    return {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}.get(digits, f"{digits}f")


def array(values: Array, name: str, mark: str = "FLASH") -> str:
    """The definition of a constant array. The macro `mark` keeps it in flash."""
    is_float = values.dtype.kind == "f"
    kind, spell, width = ("float", real, 6) if is_float else (f"{values.dtype}_t", str, 20)
    lines = (
        ", ".join(map(spell, values[start : start + width].tolist()))
        for start in range(0, len(values), width)
    )
    body = ",\n    ".join(lines)
    return f"static const {kind} {name}[{len(values)}] {mark} = {{\n    {body}\n}};"


def text(name: str) -> str:
    """A string literal in ASCII whose bytes are the UTF-8 of `name`."""
    content = name.encode(errors="surrogatepass")  # as the .bcdl file stores it
    require(
        len(content) <= _MAX_STRING_BYTES and 0 not in content,
        f"The class name {name[:40]!r} does not fit a C string, which holds at most "
        f"{_MAX_STRING_BYTES} bytes and no NUL. Rename the class, or export to ONNX.",
    )
    return quoted(name)


def quoted(name: str) -> str:
    """As `text`, but of any length, for a comment."""
    content = name.encode(errors="surrogatepass")
    # An octal escape ends after three digits; a hexadecimal one would swallow the next letter.
    return '"' + "".join(chr(b) if b in _PLAIN else f"\\{b:03o}" for b in content) + '"'

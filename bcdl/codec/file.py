"""The `.bcdl` file: magic, version, the coded stream with its blocks, the check, a checksum."""

import zlib
from typing import Any, NamedTuple

from bcdl.codec import description, table, tensors, verdict, version1
from bcdl.codec.coder import Coder, Decoder, Encoder
from bcdl.codec.numbers import Numbers
from bcdl.codec.state import State
from bcdl.errors import FormatError, require
from bcdl.graph import limits
from bcdl.graph.program import Program
from bcdl.tasks.check import Check

MAGIC = b"\xbc\xd1"
VERSION = 3

Model = Program | State  # with its graph, or weights only

# The log-odds that some decisions start from. In a file of a kilobyte, each header bit counts.
USUAL_ODDS: dict[Any, int] = {
    **dict.fromkeys(["weights only", "reshaped", "unequal", "task option", "pool option"], -3),
    "ranges": -5,
    **{(name, 0): -3 for name in ("distance", "dilation", "columns", "keywords")},
    **{(name, 0): -2 for name in ("groups", "activation", "kind", "unit", "low", "names")},
    **{("size", length): 2 for length in range(3)},
    **{"modelled": 3, ("rank", 0): 4, ("ops", 0): 3, ("ops", 1): 2},
}


class Encoded(NamedTuple):
    content: bytes
    layer_bytes: list[int]  # each layer's share of it


class Decoded(NamedTuple):
    model: Model
    layer_bytes: list[int]
    check: Check | None = None  # files before version 3 hold none


def encode(model: Model) -> Encoded:
    coder = Encoder(USUAL_ODDS)
    coder.flag("weights only", isinstance(model, State))
    if isinstance(model, State):
        tensors.write(coder, model)
    else:
        limits.check(model)
        table.write(coder, model)
        description.code_program(coder, model, VERSION)
    layer_bytes = _code_layers(coder, model, VERSION).layer_bytes
    content = _sealed(MAGIC + bytes([VERSION]) + coder.finish(), Check("unchecked"))
    limits.within("bytes", len(content), limits.MAX_FILE_BYTES)
    return Encoded(content, layer_bytes)


def with_check(content: bytes, check: Check) -> bytes:
    """A file of this version, with this check in place of its own. The length stays."""
    return _sealed(content[: -verdict.LENGTH - 4], check)


def _sealed(body: bytes, check: Check) -> bytes:
    body += verdict.encode(check)
    return body + zlib.crc32(body).to_bytes(4, "little")


def decode(content: bytes) -> Decoded:
    if not content.startswith(MAGIC) or len(content) < 8:
        raise FormatError("It is not a .bcdl file, or only the start of one.")
    version = content[2]
    if version > VERSION:
        raise FormatError(
            f"It has format version {version}, and this bcdl reads up to version {VERSION}. "
            "Upgrade bcdl."
        )
    try:
        body, checksum = content[:-4], int.from_bytes(content[-4:], "little")
        require(zlib.crc32(body) == checksum, "its checksum does not match")
        require(version, "its header is invalid")
        if version < 3:
            return Decoded(*version1.decode(body[3:])) if version == 1 else _decode(body[3:], 2)
        stream, check = body[3 : -verdict.LENGTH], body[-verdict.LENGTH :]
        return _decode(stream, version)._replace(check=verdict.decode(check))
    except ValueError as error:
        raise FormatError(f"It is damaged: {error}. Copy it again from its source.") from error


def _decode(stream: bytes, version: int) -> Decoded:
    coder = Decoder(stream, USUAL_ODDS)
    model: Model
    if coder.flag("weights only"):
        model = tensors.read(coder)
    else:
        model = table.read(coder)
        limits.check(model)
        model = description.code_program(coder, model, version)
    decoded = _code_layers(coder, model, version)
    coder.finish()
    return decoded


def _code_layers(coder: Coder, model: Model, version: int) -> Decoded:
    numbers = Numbers(coder, blocks=version > 2 and isinstance(model, State))
    coded = numbers.state(model) if isinstance(model, State) else numbers.program(model)
    return Decoded(coded, numbers.layer_bytes)

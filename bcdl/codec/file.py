"""The `.bcdl` file: magic, version, the coded stream with its blocks, the check, a checksum."""

import zlib
from collections.abc import Iterable
from io import BytesIO
from itertools import chain
from typing import Any, NamedTuple

from bcdl.codec import VERSION, description, table, tensors, verdict, version1
from bcdl.codec.coder import Coder, Decoder, Encoder
from bcdl.codec.numbers import code_layers, damaged
from bcdl.codec.state import State
from bcdl.errors import FormatError, require
from bcdl.graph import limits
from bcdl.graph.program import Program
from bcdl.tasks.check import Check

MAGIC = b"\xbc\xd1"

Model = Program | State  # with its graph, or weights only


class Encoded(NamedTuple):
    content: bytes
    layer_bytes: list[int]  # each layer's share of it


class Decoded(NamedTuple):
    model: Model
    layer_bytes: list[int]
    check: Check | None = None  # files before version 3 hold none


def encode(model: Model) -> Encoded:
    coder = Encoder()
    _, layer_bytes = _code(coder, model)
    content = _sealed(chain([MAGIC, bytes([VERSION])], coder.pieces()), Check("unchecked"))
    limits.within("bytes", len(content), limits.MAX_FILE_BYTES)
    return Encoded(content, layer_bytes)


def with_check(content: bytes, check: Check) -> bytes:
    """A file of this version, with this check in place of its own. The length stays."""
    end = len(content) - verdict.LENGTH - 4
    if content[end:-4] == verdict.encode(check):
        return content
    return _sealed([memoryview(content)[:end]], check)


def _sealed(body: Iterable[bytes | memoryview], check: Check) -> bytes:
    content, checksum = BytesIO(), 0  # which hands its bytes over without a copy
    for piece in chain(body, [verdict.encode(check)]):
        content.write(piece)
        checksum = zlib.crc32(piece, checksum)
    content.write(checksum.to_bytes(4, "little"))
    return content.getvalue()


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
        body, checksum = memoryview(content)[:-4], int.from_bytes(content[-4:], "little")
        require(zlib.crc32(body) == checksum, "its checksum does not match")
        require(version, "its header is invalid")
        if version == 1:
            return Decoded(*version1.decode(bytes(body[3:])))
        coder = Decoder(body[3:] if version == 2 else body[3 : -verdict.LENGTH], version)
        model, layer_bytes = _code(coder)
        coder.finish()
        check = None if version == 2 else verdict.decode(bytes(body[-verdict.LENGTH :]))
        return Decoded(model, layer_bytes, check)
    except ValueError as error:
        raise damaged(error) from error


def _code(coder: Coder, model: Any = None) -> tuple[Model, list[int]]:
    """The whole stream, in either direction."""
    if coder.flag("weights only", isinstance(model, State)):
        return code_layers(coder, tensors.code(coder, model or State({}, {})))
    return code_layers(coder, description.code_program(coder, table.code(coder, model)))

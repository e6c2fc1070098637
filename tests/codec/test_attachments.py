"""Named files inside a weights-only file."""

import re
import tracemalloc
import zlib
from dataclasses import replace

import pytest

import bcdl
from bcdl.codec import attachments, file
from bcdl.codec.state import State

FILES = {"config.json": b'{"a": 1}', "empty": b"", "vocab.txt": b"word\n" * 10_000}


def encoded(files):
    return file.encode(State({}, {}, attachments=files)).content


def test_they_come_back_and_are_stored_compressed():
    content = encoded(FILES)
    state = file.decode(content).model
    assert state.attachments == FILES
    assert replace(state.with_weights({}), task=None).attachments == FILES
    assert len(content) < 300


@pytest.mark.parametrize(
    "name", ["", "..", "../x", "/x", "a/b", "a\\b", "C:x", ".bashrc", "x.", "NUL.txt", "a\n", "é"]
)
def test_a_name_that_is_no_plain_file_name_is_neither_written_nor_read(name, monkeypatch):
    with pytest.raises(bcdl.BcdlError, match="no plain file name"):
        encoded({name: b""})
    with monkeypatch.context() as unchecked:
        unchecked.setattr(attachments, "_PLAIN", re.compile(".*", re.S))
        content = encoded({name: b""})
    with pytest.raises(bcdl.FormatError, match="no plain file name"):
        file.decode(content)


def test_names_must_differ_in_more_than_case():
    with pytest.raises(bcdl.BcdlError, match="stands twice"):
        encoded({"a.txt": b"", "A.txt": b""})


def test_their_total_is_limited(monkeypatch):
    content = encoded(FILES)
    monkeypatch.setattr(attachments, "MAX_ATTACHED_BYTES", 50_000)
    with pytest.raises(bcdl.FormatError, match="attached bytes: 50,008 is past"):
        file.decode(content)


def test_one_that_is_longer_than_stated_is_not_unpacked(monkeypatch):
    monkeypatch.setattr(attachments, "_deflated", lambda content: zlib.compress(bytes(10**7)))
    content = encoded({"small": b"1"})
    tracemalloc.start()
    with pytest.raises(bcdl.FormatError, match="another length"):
        file.decode(content)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6

"""What goes wrong outside the config is named, with its remedy."""

import errno
import os
from pathlib import Path

import pytest
from command_line import refuse, save_data, tiny

MODEL = Path(__file__).parents[2] / "docs/results/lenet300_tiny.bcdl"


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("a.bin", b"\x1c\0\0\0TFL3" + bytes(40), "TensorFlow Lite"),
        ("a.pt", b"\x89HDF\r\n\x1a\n" + bytes(40), "HDF5"),
        ("A.ORT", b"\x08\x09\x12\x07pytorch", "ONNX"),
        ("a.gguf", b"GGUF\3\0\0\0" + bytes(40), "GGUF"),
    ],
)
def test_a_model_of_another_kind_is_named(name, content, kind):
    Path(name).write_bytes(content)
    assert kind in refuse("inspect", f"file={name}")
    assert kind in refuse("train", *tiny(save_data("d.npz")), f"init={name}")


def test_weights_and_a_compressed_file_are_told_apart():
    Path("w.pth").write_bytes(b"PK\3\4" + bytes(40))
    assert "is a PyTorch file" in refuse("predict", "file=w.pth", "input=x.npy")
    assert "is damaged" in refuse("train", *tiny(save_data("d.npz")), "init=w.pth")
    assert "is a bcdl file" in refuse("train", *tiny("d.npz"), f"init={MODEL}")


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES])
@pytest.mark.parametrize("line", [("export", f"file={MODEL}", "format=c"), ("report", "runs=.")])
def test_a_folder_that_cannot_be_written(number, line, monkeypatch):
    def mkdir(path, *args, original=os.mkdir):
        if Path(path).parent.name == "fixed":
            raise OSError(number, os.strerror(number), os.fspath(path))
        original(path, *args)

    monkeypatch.setattr(os, "mkdir", mkdir)
    message = refuse(*line, "out=fixed")
    assert all(part in message for part in ("fixed", os.strerror(number), "out=DIR"))
    assert "Errno" not in message

"""Naming a model file of another kind than the one that was expected."""

from pathlib import Path

READERS = {".tflite": "tflite", ".onnx": "onnx"}  # of `read_model`. Each has an extra of its name
_KINDS = {  # its suffixes, and what stands in its first bytes
    "a TensorFlow Lite model": ((".tflite", ".lite"), b"TFL3"),
    "a Keras or HDF5 file": ((".keras", ".h5", ".hdf5"), b"\x89HDF"),
    "a GGUF model": ((".gguf",), b"GGUF"),
    "an ONNX model": ((".onnx", ".ort"), None),
    "a TensorFlow graph": ((".pb",), None),
    "a Core ML model": ((".mlmodel",), None),
    "a NumPy file": ((".npy", ".npz"), None),
    "a PyTorch file": ((".pt", ".pth", ".ckpt", ".pt2", ".safetensors"), None),
    "a bcdl file": ((".bcdl",), None),
}


def other_kind(path: Path, expected: str) -> str | None:
    """What a file that could not be read is, unless it seems to be of the `expected` suffix."""
    with path.open("rb") as file:
        start = file.read(8)
    kinds = [kind for kind, (_, mark) in _KINDS.items() if mark and mark in start]
    kinds += [kind for kind, (suffixes, _) in _KINDS.items() if path.suffix.lower() in suffixes]
    return kinds[0] if kinds and expected not in _KINDS[kinds[0]][0] else None

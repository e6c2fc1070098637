"""The `.bcdl` file: its versions and its entropy coders. No torch."""

VERSION = 3
LARGEST_TILE = 4  # a side; it is here as `bcdl --help` needs it, and must not import numpy
RUNTIME_LIMIT = 64  # of an integer in ONNX Runtime, whose products overflow beyond it without VNNI

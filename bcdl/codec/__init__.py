"""The `.bcdl` file: its versions and its entropy coders. No torch."""

VERSION = 3
LARGEST_TILE = 4  # a side; it is here as `bcdl --help` needs it, and must not import numpy

"""Damages a .bcdl file in many ways, and checks that opening it stays safe.

Every truncation and corruption must raise FormatError. With its checksum repaired, each must
raise it or else load, and predict if it has a graph, within 2 s and 1 GB.
"""

import argparse
import resource
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from random import Random
from time import perf_counter

import numpy as np

import bcdl

MAX_SECONDS, MAX_BYTES = 2, 10**9


def truncations(content: bytes, most: int = 10_000) -> Iterator[bytes]:
    """Every one, or this many evenly spaced."""
    return (content[:length] for length in range(0, len(content), len(content) // most + 1))


def corruptions(content: bytes, count: int, seed: int = 0) -> Iterator[bytes]:
    """A flipped bit, or a few bytes overwritten, zeroed, inserted or removed."""
    rng = Random(seed)
    while count:
        # Most harm is done at the ends: shapes come first, and a bulk layer's classes last.
        places = range(len(content))
        start = rng.choice(rng.choice([places[:64], places[-64:], places]))
        length = rng.choice([1, 1, 2, 8])
        removed, inserted = rng.choice(
            [
                (1, bytes([content[start] ^ 1 << rng.randrange(8)])),
                (length, rng.randbytes(length)),
                (length, bytes(length)),
                (0, rng.randbytes(length)),
                (length, b""),
            ]
        )
        damaged = content[:start] + inserted + content[start + removed :]
        if damaged != content:
            count -= 1
            yield damaged


def repaired(content: bytes) -> bytes:
    return content[:-4] + zlib.crc32(content[:-4]).to_bytes(4, "little")


def opens(content: bytes) -> bool:
    """True if it loads and predicts, False on FormatError. Any other error is a bug, and raised."""
    try:
        model = bcdl.CompressedModel(content)
    except bcdl.FormatError:
        return False
    if not model.weights_only:
        with np.errstate(all="ignore"):  # damaged constants may overflow
            model.predict(*(np.ones((1, *shape)) for shape in model.program.input_shapes))
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE.bcdl")
    parser.add_argument("--count", type=int, default=10_000, help="cases of each kind")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    content = bcdl.load(arguments.file).content

    def cases() -> Iterator[bytes]:
        yield from truncations(content, arguments.count)
        yield from corruptions(content, arguments.count, arguments.seed)

    outcomes = list(map(opens, cases()))
    unnoticed = sum(outcomes)
    print(f"{len(outcomes):,} truncations and corruptions: {unnoticed} opened")

    opened, slowest = 0, 0.0
    for case in cases():
        start = perf_counter()
        opened += opens(repaired(case))
        slowest = max(slowest, perf_counter() - start)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(
        f"With the checksum repaired: {opened:,} opened, {len(outcomes) - opened:,} were refused; "
        f"slowest {slowest:.2f} s, peak memory of this process {peak / 1e6:.0f} MB"
    )
    sys.exit(bool(unnoticed) or slowest > MAX_SECONDS or peak > MAX_BYTES)


if __name__ == "__main__":
    main()

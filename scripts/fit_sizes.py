"""Fits the bytes of each piece of integer C, for bcdl/export/integer/sizes.py. Run it after a
change to the templates. It links random nets, and finds the lowest sizes that cover all of them.
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import numpy as np
from scipy.optimize import linprog

from bcdl.export.integer import Firmware, sizes
from bcdl.graph.program import Program

ROOT = Path(__file__).parents[1]
USUAL_WEIGHT = 4  # nets such as people write count for this many odd ones


def linked(program: Program) -> tuple[int, int]:
    firmware = Firmware(program)
    twin, measure = firmware.twin, import_module("firmware").measure
    with tempfile.TemporaryDirectory() as folder:
        firmware.write(folder)
        inputs = np.ones((1, twin.input.size), twin.input.kind)
        return measure(Path(folder), inputs, twin.output.size, "cortex-m0", counts=False)[:2]


def fit(
    pieces: Sequence[Counter[str]], needed: Sequence[int], weights: Sequence[float]
) -> dict[str, int]:
    names = sorted({name for each in pieces for name in +each})
    counts = np.array([[each[name] for name in names] for each in pieces])
    found = linprog(weights @ counts, -counts, -np.array(needed), integrality=1).x
    return {name: round(size) for name, size in zip(names, found, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=130, help="each gives two nets")
    sys.path += [str(ROOT / folder) for folder in ("scripts", "tests", "tests/export")]
    nets, programs = import_module("small_nets"), []
    for seed in range(parser.parse_args().seeds):
        programs += [nets.usual_net(seed), nets.small_net(seed, 1 + seed // 4 % 7)]
    layouts = [Firmware(program).layout for program in programs]
    flash, ram = np.array([linked(program) for program in programs]).T
    weights = np.resize([USUAL_WEIGHT, 1], len(programs))
    code = flash - [sum(sizes.arrays(layout)) for layout in layouts]
    stack = ram - [layout.memory.size for layout in layouts]
    of_code = fit([*map(sizes.code_pieces, layouts)], code, weights / flash)
    of_stack = fit([*map(sizes.stack_pieces, layouts)], stack, weights / ram)
    print("_PIECES =", {name: (size, of_stack.get(name, 0)) for name, size in of_code.items()})


if __name__ == "__main__":
    main()

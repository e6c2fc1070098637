"""Fits the bytes and the instructions of each piece of integer C, and writes them to
bcdl/export/integer/fitted.json. Run it after a change to the templates. It links and emulates
random nets. Sizes are the lowest that cover all of them, and instructions the nearest.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linprog, nnls

from bcdl.export.integer import Firmware, instructions, sizes
from bcdl.export.integer.layout import Layout
from bcdl.graph.program import Program

ROOT = Path(__file__).parents[1]
USUAL_WEIGHT = 4  # nets such as people write count for this many odd ones
COUNTED, LONGEST = 165, 5_000_000  # so many nets, of up to so many instructions; counting is slow
SHORTEST = 3000  # instructions of a step whose count is fitted


class Sample(NamedTuple):
    layout: Layout
    weight: int
    measured: dict[str, Any]  # on each core


def programs(seeds: int) -> Iterator[tuple[Program, int]]:
    sys.path += [str(ROOT / folder) for folder in ("scripts", "tests", "tests/export")]
    nets = import_module("small_nets")
    for seed in range(seeds):
        usual, odd = nets.usual_net(seed), nets.small_net(seed, 1 + seed // 4 % 7)
        branching, share = nets.branching_net(seed), (None, 0.8, None, 0.6, None)[seed % 5]
        for optimize in sizes.CORES:
            yield from [(usual.optimized(optimize), USUAL_WEIGHT), (odd.optimized(optimize), 1)]
            if optimize == "speed" or seed // 2 % 2 == 0:
                yield nets.built(branching, optimize, share), 2
    for seed in range(seeds // 8):
        for optimize in sizes.CORES:
            yield nets.built(nets.residual_net(seed), optimize, 0.4 + seed % 4 / 10), USUAL_WEIGHT


def sample(program: Program, weight: int, counts: bool) -> Sample:
    firmware = Firmware(program)
    twin, measure = firmware.twin, import_module("firmware").measure
    inputs = twin.quantize(import_module("small_nets").examples(program, 4))[2:3]
    counts = counts and max(firmware.instructions.values()) < LONGEST
    with tempfile.TemporaryDirectory() as folder:
        firmware.write(folder)
        cores = sizes.CORES[program.build.optimize]
        found = {
            core: measure(Path(folder), inputs, twin.output.size, core, counts, profile=True)
            for core in cores
        }
    for each in found.values():
        np.testing.assert_array_equal(each.outputs.ravel(), twin.predict_int(inputs).ravel())
    return Sample(firmware.layout, weight, found)


def matrix(rows: Sequence[Mapping[str, float]]) -> tuple[list[str], Any]:
    names = sorted({name for row in rows for name in row if row[name]})
    return names, np.array([[row.get(name, 0) for name in names] for row in rows], float)


def covering(pieces: Sequence[Mapping[str, int]], needed: Any, weights: Any) -> dict[str, int]:
    names, counts = matrix(pieces)
    found = linprog(
        weights @ counts, -counts, -needed, integrality=1, options={"mip_rel_gap": 2e-3}
    )
    return {name: round(size) for name, size in zip(names, found.x, strict=True)}


def fit(samples: list[Sample]) -> dict[str, Any]:
    fitted: dict[str, Any] = {}
    for optimize in sizes.CORES:
        layouts, weights, found = zip(
            *(x for x in samples if x.layout.optimize == optimize), strict=True
        )
        flash, ram = np.array([np.max([x[:2] for x in each.values()], 0) for each in found]).T
        code = flash - [sum(sizes.arrays(layout)) for layout in layouts]
        stack = ram - [layout.memory.size for layout in layouts]
        fitted[optimize] = {
            "code": covering([*map(sizes.code_pieces, layouts)], code, weights / flash),
            "stack": covering([*map(sizes.stack_pieces, layouts)], stack, weights / ram),
        }
    for core in sizes.LEVELS:
        counted = [
            (x.layout, x.measured[core])
            for x in samples
            if core in x.measured and x.measured[core].instructions
        ]
        rows = [(instructions.turns(x.calls), found.instructions) for x, found in counted]
        for layout, found in counted:
            if len(found.profile) == len(layout.calls):  # no step was inlined
                steps = zip(layout.calls, (each.total() for each in found.profile), strict=True)
                rows += [(instructions.turns([call]), n) for call, n in steps if n > SHORTEST]
        names, turns = matrix([each for each, _ in rows])
        shares = turns / np.array([count for _, count in rows])[:, None]
        costs = nnls(shares, np.ones(len(rows)))[0]
        fitted[core] = dict(zip(names, costs.round(2).tolist(), strict=True))
        misses = np.quantile(np.abs(shares[: len(counted)] @ costs - 1), [0.5, 0.95])
        print(
            f"{core}: half of the counts are within {misses[0]:.0%}, and 95% within {misses[1]:.0%}"
        )
    return fitted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=130, help="each gives three nets")
    nets = enumerate(programs(parser.parse_args().seeds))
    samples = [sample(*each, number < COUNTED) for number, each in nets]
    sizes.FITTED_PATH.write_text(json.dumps(fit(samples), indent=1) + "\n")


if __name__ == "__main__":
    main()

"""Building float C with this machine's compiler, and running it."""

import subprocess
from collections.abc import Mapping
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bcdl.errors import printable, require
from bcdl.export.checks import checked
from bcdl.export.footprint import write_files
from bcdl.graph.program import Program
from bcdl.graph.weights import Array

# One array holds an example's inputs, and then its outputs.
_DRIVER = """
#include <stdio.h>
#include "{name}.h"
static float all[{size}];
int main(void)
{{
    FILE *inputs = fopen("inputs", "rb"), *outputs = fopen("outputs", "wb");
    while (fread(all, sizeof *all, {taken}, inputs)) {{
        {prefix}_predict({arguments});
        fwrite(all + {taken}, sizeof *all, {size} - {taken}, outputs);
    }}
    return fclose(outputs);
}}
"""


def tried(
    program: Program, sources: Mapping[str, str], prefix: str, name: str, allow_worse: bool
) -> str:
    """What was measured, in words."""
    count, shapes = len(program.input_shapes), program.output_shapes
    *starts, size = np.cumsum([0, *map(prod, program.input_shapes + shapes)]).tolist()
    arguments = ", ".join(f"all + {start}" for start in starts)
    driver = _DRIVER.format(
        name=name, prefix=prefix, size=size, taken=starts[count], arguments=arguments
    )
    with TemporaryDirectory() as place:
        folder = Path(place)
        write_files(folder, {**sources, "_main.c": driver})
        line = ["cc", "-std=c99", "-O1", "_main.c", f"{name}.c", "-lm", "-o", "trial"]

        def run(inputs: list[Array]) -> list[Array]:
            np.hstack([x.reshape(len(x), -1) for x in inputs]).tofile(folder / "inputs")
            status = subprocess.run([folder / "trial"], cwd=folder, check=False).returncode
            require(not status, f"The float C crashed, with status {status}. Nothing was written.")
            rows = np.fromfile(folder / "outputs", np.float32).reshape(len(inputs[0]), -1)
            parts = np.hsplit(rows, [start - starts[count] for start in starts[count + 1 :]])
            return [y.reshape(len(y), *shape) for y, shape in zip(parts, shapes, strict=True)]

        try:
            subprocess.run(line, cwd=folder, capture_output=True, check=True)
            return checked(program, "float C, built by cc,", run, allow_worse)
        except subprocess.CalledProcessError as error:
            cause = printable(error.stderr.decode(errors="replace").strip()[:200])
            return f"Unchecked: cc could not build the float C here: {cause}"
        except OSError as error:
            return f"Unchecked: the float C is tried with the compiler cc, and here: {error}"

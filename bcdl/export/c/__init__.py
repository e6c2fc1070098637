"""A program as C99 that allocates nothing and needs only libm."""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bcdl.errors import printable, require
from bcdl.export.c.rendering import check_names, render
from bcdl.export.c.schedule import Schedule
from bcdl.export.checks import checked
from bcdl.export.footprint import Footprint, ports, write_files
from bcdl.graph.program import Program
from bcdl.graph.weights import Array

_POINTER_BYTES = 4  # on a 32-bit microcontroller
_DRIVER = "_trial.c"


def write(
    program: Program,
    folder: Path,
    prefix: str = "model",
    name: str = "model",
    allow_worse: bool = False,
) -> Footprint:
    """Writes `name`.c and `name`.h. Every public name in them starts with `prefix`."""
    check_names(prefix, name, folder)
    schedule, (inputs, outputs) = Schedule(program), ports(program)
    constants = [table.nbytes for step in schedule.steps for table in step.tables.values()]
    sources = render(
        "float",
        {f"{name}.c": "model.c", f"{name}.h": "model.h", _DRIVER: "trial.c"},
        program=program,
        prefix=prefix,
        name=name,
        inputs=inputs,
        outputs=outputs,
        schedule=schedule,
        constants=constants,
    )
    with TemporaryDirectory() as place:
        write_files(Path(place), sources)
        check = _tried(program, Path(place), name, allow_worse)
    del sources[_DRIVER]
    names = sum(len(name.encode()) + 1 + _POINTER_BYTES for name in program.output_names)
    return Footprint(
        write_files(folder, sources),
        flash=sum(constants) + names,
        ram=schedule.nbytes,
        note="Flash counts weights, tables and class names, but not machine code. RAM counts "
        "the static buffers, but not the stack or the caller's input and logits.",
        check=check,
    )


def _tried(program: Program, folder: Path, name: str, allow_worse: bool) -> str:
    """Builds it with this machine's compiler, runs it, and says what was measured."""
    inputs, outputs = ports(program)

    def run(batches: list[Array]) -> list[Array]:
        for port, batch in zip(inputs, batches, strict=True):
            batch.tofile(folder / port)
        status = subprocess.run([folder / "trial"], cwd=folder, check=False).returncode
        require(not status, f"The float C crashed, with status {status}. Nothing was written.")
        return [np.fromfile(folder / y, np.float32).reshape(-1, *outputs[y]) for y in outputs]

    line = ["cc", "-std=c99", "-O1", _DRIVER, f"{name}.c", "-lm", "-o", "trial"]
    try:
        subprocess.run(line, cwd=folder, capture_output=True, check=True)
        return checked(program, "float C, built by cc,", run, allow_worse)
    except subprocess.CalledProcessError as error:
        cause = printable(error.stderr.decode(errors="replace").strip()[:200])
        return f"Unchecked: cc could not build the float C here: {cause}"
    except OSError as error:
        return f"Unchecked: the float C is tried with the compiler cc, and here: {error}"

"""A program as C99 with no floats, which reads its weights from flash as it goes."""

from hashlib import sha256
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bcdl.export.c.rendering import check_names, render
from bcdl.export.footprint import Footprint, write_files
from bcdl.export.integer import instructions, sizes
from bcdl.export.integer.lowering import lower
from bcdl.export.integer.schedule import scheduled
from bcdl.export.memory import Buffer
from bcdl.graph.program import Program
from bcdl.graph.weights import Array
from bcdl.tasks.check import Check

# They make the folder a CMake project and an Arduino library, for all the models in it. So any
# that is there already stays.
SHARED_FILES = ("CMakeLists.txt", "library.properties")
_MANTISSA_BITS = 24
_MAX_SHIFT = 62


class _Trial(NamedTuple):
    """The self-test's inputs come from a linear congruential generator, so they take no flash."""

    rounds: int = 3
    fading: int = 2  # bits, from one input to the next
    multiplier: int = 1664525
    increment: int = 1013904223

    def inputs(self, buffer: Buffer) -> Array:
        state, states = 0, []
        for _ in range(self.rounds * buffer.size):
            states.append(state := (state * self.multiplier + self.increment) % 2**32)
        cells = np.reshape(states, (self.rounds, -1)) >> 32 - 8 * buffer.kind.itemsize
        cells += buffer.limits[0]
        return (cells >> self.fading * np.arange(self.rounds)[:, None]).astype(buffer.kind)


def file_names(name: str) -> dict[str, str]:
    """A model's own files, each with its template."""
    return {
        f"{name}.c": "model.c",
        f"{name}.h": "model.h",
        f"{name}_self_test.c": "self_test.c",
        f"examples/{name}_self_test/{name}_self_test.ino": "self_test.ino",
    }


class Firmware:
    """`twin` runs it in numpy. `flash` and `ram` are estimates in bytes, and `instructions` has
    one for each core. `check` compares it with its file, if there were examples for that."""

    def __init__(self, program: Program, content: bytes = b"", wide: bool = False) -> None:
        """`program` must hold its ranges. `content` is its file, whose hash goes in the header."""
        self.twin = lower(program, wide)
        self.check = Check("unchecked", what="integer C", against="file")
        self.layout = scheduled(self.twin.steps, program.build)
        self._sha256 = content and sha256(content).hexdigest()
        self.flash, self.ram = sizes.flash(self.layout), sizes.ram(self.layout)

    @property
    def instructions(self) -> dict[str, int]:
        """For one example, on a `cortex-m0` at -Os and a `cortex-m4` at -O2."""
        return instructions.of_layout(self.layout)

    def write(
        self, folder: str | PathLike[str], prefix: str = "model", name: str = "model"
    ) -> Footprint:
        """Every public name in C starts with `prefix`, and each source file's with `name`."""
        check_names(prefix, name, Path(folder))
        shared = {path: path for path in SHARED_FILES if not Path(folder, path).exists()}
        twin, trial = self.twin, _Trial()
        sources = render(
            "integer",
            file_names(name) | shared,
            **vars(self.layout),
            program=twin.program,
            prefix=prefix,
            name=name,
            sha256=self._sha256,
            twin=twin,
            fixed_point=_fixed_point(twin.gains, twin.offsets),
            trial=trial,
            expected=twin.predict_int(trial.inputs(twin.input)).ravel(),
            constants=sizes.arrays(self.layout),
        )
        files = write_files(Path(folder), sources)
        figures = self.flash, self.ram, self._note(), str(self.check)
        counts = {_spelled(core): count for core, count in self.instructions.items()}
        return Footprint(files, *figures, tuple(counts.items()))

    def _note(self) -> str:
        optimize, kinds = self.layout.optimize, {call.kind for call in self.layout.calls}
        cores = " or a ".join(map(_spelled, sizes.CORES[optimize]))
        build, sides = self.twin.program.build, {"max_flash": self.flash, "max_ram": self.ram}
        missed = [key for key, used in sides.items() if 0 < getattr(build, key) < used]
        return (
            f"These are estimates for optimize={optimize}. Flash and RAM are for a {cores}, with "
            "code and stack, and without the caller's input and outputs."
            + " To fit max_ram, the first layers run patch by patch." * self.layout.is_patched
            + " No layer runs in blocks: the weights are too sparse, or max_ram has no room."
            * (optimize == "speed" and "block" not in kinds)
            + "".join(
                f" It misses the file's {key}={getattr(build, key)}: to meet that, compress with "
                f"optimize={optimize}."
                for key in missed
            )
        )


def _spelled(core: str) -> str:
    return f"{core.title()} at {sizes.LEVELS[core]}"


def _fixed_point(gains: Array, offsets: Array) -> dict[str, list[int]]:
    shifts = np.clip(_MANTISSA_BITS - np.frexp(gains)[1], 0, _MAX_SHIFT)
    numbers = {"multipliers": np.ldexp(gains, shifts), "shifts": shifts, "offsets": offsets}
    return {name: [round(value) for value in values.tolist()] for name, values in numbers.items()}

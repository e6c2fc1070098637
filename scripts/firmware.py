"""Links each file's C alone, runs it on an emulated Cortex-M, and checks it against numpy.
A Cortex-M0 is compiled at -Os, and a Cortex-M4 at -O2.

Flash is all that the linker keeps for the entry point, library routines included. RAM is static
data and the deepest stack. Neither counts the caller's input and output arrays. Instructions are
those of the slowest example, and are not cycles.

Needs Debian's gcc-arm-none-eabi and libnewlib-arm-none-eabi, and bcdl's dev extra.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import unicorn
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection
from unicorn import arm_const as arm

import bcdl
from bcdl.export import c
from bcdl.export.integer.sizes import LEVELS
from bcdl.graph.weights import Array

COMPILE = [
    *["arm-none-eabi-gcc", "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"],
    *["-mthumb", "-ffunction-sections", "-fdata-sections", "-nostartfiles", "--specs=nano.specs"],
]
CORES = {
    "cortex-m0": ([], arm.UC_CPU_ARM_CORTEX_M0),
    "cortex-m4": (["-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"], arm.UC_CPU_ARM_CORTEX_M4),
}
FLASH, RAM, SPAN = 0x0800_0000, 0x2000_0000, 0x0100_0000
INPUT, OUTPUT, STACK_TOP = RAM + SPAN // 2, RAM + SPAN * 3 // 4, RAM + SPAN
FINISHED = FLASH + SPAN - 4  # where the entry point returns to
UNTOUCHED = b"\xa5" * 0x10000  # the stack, before a run
FIRST_WIDE = 0xE800  # Thumb instructions that start with this or more take two halfwords
TOLERANCE = 1e-4  # of the largest logit, for floats
HEADER = "| File | File bytes | Flash | RAM | Instructions |\n|---|--:|--:|--:|--:|"


class Measured(NamedTuple):
    flash: int
    ram: int
    instructions: int
    outputs: Array
    profile: list[Counter[str]]


def measure(
    folder: Path,
    inputs: Array,
    outputs: int,
    core: str,
    counts: bool = True,
    level: str = "",
    profile: bool = False,
) -> Measured:
    """Runs the model.c in `folder`, which is integer C unless `inputs` are floats. A `profile`
    has the instructions of each call that the entry point makes, by function."""
    floats = inputs.dtype.kind == "f"
    entry, kind = ("model_predict", "<f4") if floats else ("model_predict_int", "<i4")
    flags, model = CORES[core]
    layout = f"-Wl,--gc-sections,-e,{entry},-Ttext={FLASH:#x},-Tdata={RAM:#x}"
    command = [
        *COMPILE,
        level or LEVELS[core],
        f"-mcpu={core}",
        *flags,
        layout,
        "model.c",
        "-lm",
        "-o",
        "model.elf",
    ]
    subprocess.run(command, cwd=folder, check=True)

    cpu = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB | unicorn.UC_MODE_MCLASS)
    cpu.ctl_set_cpu_model(model)
    cpu.mem_map(FLASH, SPAN)
    cpu.mem_map(RAM, SPAN)
    start, flash, static = load(folder / "model.elf", cpu)
    cpu.mem_write(STACK_TOP - len(UNTOUCHED), UNTOUCHED)
    registers = {
        arm.UC_ARM_REG_R0: INPUT,
        arm.UC_ARM_REG_R1: OUTPUT,
        arm.UC_ARM_REG_SP: STACK_TOP,
        arm.UC_ARM_REG_LR: FINISHED | 1,
    }
    executed: list[int] = []
    results, calls = [], [Counter[str]()]
    function = cache(partial(function_at, folder / "model.elf"))

    @cache
    def length(address: int, size: int) -> int:
        halfwords, count = iter(np.frombuffer(cpu.mem_read(address, size), "<u2")), 0
        for halfword in halfwords:
            count += 1
            if halfword >= FIRST_WIDE:
                next(halfwords)
        return count

    def count_block(_: unicorn.Uc, address: int, size: int, __: None) -> None:
        executed[-1] += length(address, size)
        if profile and len(executed) == 1:
            if (name := function(address)) != entry:
                calls[-1][name] += length(address, size)
            elif calls[-1]:
                calls.append(Counter())

    if counts:
        cpu.hook_add(unicorn.UC_HOOK_BLOCK, count_block)
    for example in inputs:
        executed.append(0)
        cpu.mem_write(INPUT, example.tobytes())
        for register, value in registers.items():
            cpu.reg_write(register, value)
        cpu.emu_start(start | 1, FINISHED)
        results.append(np.frombuffer(cpu.mem_read(OUTPUT, 4 * outputs), kind))
    stack = cpu.mem_read(STACK_TOP - len(UNTOUCHED), len(UNTOUCHED)).lstrip(UNTOUCHED[:1])
    made = [call for call in calls if call]
    return Measured(flash, static + len(stack), max(executed), np.array(results), made)


def function_at(path: Path, address: int) -> str:
    with path.open("rb") as file:
        table = ELFFile(file).get_section_by_name(".symtab")
        assert isinstance(table, SymbolTableSection)
        for symbol in table.iter_symbols():
            if 0 <= address - (symbol["st_value"] & ~1) < symbol["st_size"]:
                return symbol.name.partition(".")[0]
    return "?"


def load(path: Path, cpu: unicorn.Uc) -> tuple[int, int, int]:
    """The entry point, and the bytes of flash and of static RAM."""
    flash = static = 0
    with path.open("rb") as file:
        elf = ELFFile(file)
        for section in elf.iter_sections():
            if section["sh_flags"] & SH_FLAGS.SHF_ALLOC:
                cpu.mem_write(section["sh_addr"], section.data())
                flash += section["sh_size"] * (section["sh_type"] != "SHT_NOBITS")
                static += section["sh_size"] * bool(section["sh_flags"] & SH_FLAGS.SHF_WRITE)
        return elf.header.e_entry, flash, static


def row(path: Path, arguments: argparse.Namespace, folder: Path) -> str:
    model = bcdl.load(path)
    if arguments.inputs:
        known = np.load(arguments.inputs).astype(np.float32)
    else:
        low, high = (0, 255) if model.program.signature.pixels else (-1, 1)
        shape = (arguments.examples, *model.input_shape)
        known = np.random.default_rng(0).uniform(low, high, shape).astype(np.float32)
    inputs = known[: arguments.examples]
    if arguments.float:
        c.write(model.program, folder)
        expected = model.predict(inputs)
    else:
        firmware = model.to_integer(
            known if arguments.inputs or not model.program.ranges else None,
            optimize=arguments.optimize,
            allow_worse=True,
        )
        firmware.write(folder)
        inputs = firmware.twin.quantize(inputs)
        expected = firmware.twin.predict_int(inputs)
    options = {"level": arguments.level, "profile": arguments.profile}
    *figures, outputs, calls = measure(folder, inputs, expected[0].size, arguments.core, **options)
    for number, call in enumerate(calls, 1):
        parts = ", ".join(f"{name} {count:,}" for name, count in call.most_common())
        print(f"{number:3} {call.total():12,}  {parts}", file=sys.stderr)
    difference = np.abs(outputs.ravel() - expected.ravel()).max()
    if not difference <= arguments.float * TOLERANCE * np.abs(expected).max():
        sys.exit(f"{path}: the Cortex-M's outputs differ from numpy's by {difference:.2g}.")
    return f"| {path.stem} | {' | '.join(f'{n:,}' for n in (model.nbytes, *figures))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE.bcdl")
    parser.add_argument("--core", choices=CORES, default="cortex-m0")
    parser.add_argument("--level", default="", help="as in --level=-O2; by default the core's")
    parser.add_argument("--optimize", choices=["size", "speed"], help="by default the file's")
    parser.add_argument("--profile", action="store_true", help="print each step's instructions")
    parser.add_argument("--float", action="store_true", help="the float export, not the integer")
    parser.add_argument(
        "--inputs", type=Path, help="a .npy of raw examples, in place of random ones. "
        "A file with no activation ranges has them measured on all of these",
    )  # fmt: skip
    parser.add_argument("--examples", type=int, default=3, help="how many to run")
    arguments = parser.parse_args()
    if not shutil.which(COMPILE[0]):
        sys.exit(f"Missing {COMPILE[0]}: apt install gcc-arm-none-eabi libnewlib-arm-none-eabi")
    print(HEADER)
    for path in arguments.files:
        with tempfile.TemporaryDirectory() as folder:
            print(row(path, arguments, Path(folder)), flush=True)


if __name__ == "__main__":
    main()

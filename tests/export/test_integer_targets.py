"""Integer C on the cores that it is for, each in an emulator, and in users' build systems."""

import re
import runpy
import shutil
import subprocess
from functools import cache
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
from command_line import refuse, save_data, save_tones, succeed
from programs import Builder, small_lenet
from runtimes import STRICT
from small_nets import examples, measured, small_net, sound_net, usual_net

from bcdl.codec.file import encode
from bcdl.export import c
from bcdl.export.integer import Firmware
from bcdl.graph import ops
from bcdl.graph.interpreter import predict
from bcdl.graph.program import Signature

WARNINGS = [*STRICT[1:], "-Os"]
SELF_TEST = """
#include "model.h"
static model_input_t input[MODEL_INPUT_SIZE];
static int32_t outputs[MODEL_OUTPUT_SIZE], scratch[MODEL_SCRATCH_BYTES / 4];
#define FAILS (model_self_test(input, outputs, scratch) != 0)
"""
ON_HOST = SELF_TEST + "int main(void) { return FAILS; }\n"
ON_RISC_V = (
    SELF_TEST
    + """
void _start(void)
{
    register long status __asm__("a0") = FAILS;
    __asm__ volatile("li t0, 93; ecall" : : "r"(status)); /* exit, as RV32E calls it */
}
"""
)
ON_AVR = """
#include <avr/io.h>
#include <avr/sleep.h>
static void say(const char *text)
{
    UCSR0B = 1 << TXEN0;
    for (; *text; UDR0 = *text++) loop_until_bit_is_set(UCSR0A, UDRE0);
    sleep_mode(); /* with interrupts off, this ends the simulation */
}
int main(void) { say(FAILS ? "failed\\n" : "passed\\n"); }
"""
NETS = [(small_net, 1), (small_net, 6), (small_net, 7), (sound_net, 0)]


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {programs}")


def run(folder, *words):
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@cache
def script():
    return runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "firmware.py"))


def linked(firmware, folder, core="cortex-m0"):
    twin = firmware.twin
    firmware.write(folder)
    inputs = twin.quantize(examples(twin.program, 3))
    expected = twin.predict_int(inputs).reshape(3, -1)
    figures = script()["measure"](folder, inputs, expected.shape[1], core, counts=False)
    np.testing.assert_array_equal(figures.outputs, expected)
    return figures


@needs("arm-none-eabi-gcc")
@pytest.mark.parametrize("seed", range(1000, 1008))  # none of these was fitted to
def test_a_cortex_m0_takes_a_little_less_than_is_printed(seed, tmp_path):
    firmware = Firmware(usual_net(seed))
    figures = linked(firmware, tmp_path)
    assert figures.flash <= firmware.flash <= 1.1 * figures.flash
    assert figures.ram <= firmware.ram <= 1.1 * figures.ram
    assert " U " not in run(tmp_path, "arm-none-eabi-nm", "model.elf")
    assert "__aeabi" not in run(tmp_path, "arm-none-eabi-nm", "model.elf")


@needs("arm-none-eabi-gcc")
@pytest.mark.parametrize(("net", "seed"), NETS)
def test_on_a_cortex_m4(net, seed, tmp_path):
    assert linked(Firmware(net(seed)), tmp_path, "cortex-m4").flash


@needs("riscv64-unknown-elf-gcc", "qemu-riscv32")
@pytest.mark.parametrize(("net", "seed"), NETS)
def test_on_rv32ec(net, seed, tmp_path):
    Firmware(net(seed)).write(tmp_path)
    (tmp_path / "main.c").write_text(ON_RISC_V)
    target = ["-march=rv32ec", "-mabi=ilp32e", "-ffreestanding", "-nostdlib", "-Wl,--no-relax"]
    sources = ["main.c", "model.c", "model_self_test.c", "-lgcc"]
    run(tmp_path, "riscv64-unknown-elf-gcc", *WARNINGS, *target, *sources)
    run(tmp_path, "qemu-riscv32", "a.out")


def on_avr(folder, main, *sources):
    """What it says, and the bytes of constants that were copied to RAM."""
    (folder / "main.c").write_text(main + ON_AVR)
    run(folder, "avr-gcc", *WARNINGS, "-mmcu=atmega1284p", "main.c", "model.c", *sources)
    copied = int(run(folder, "avr-size", "a.out").splitlines()[1].split()[1])
    return run(folder, "simavr", "-m", "atmega1284p", "-f", "16000000", "a.out"), copied


@needs("avr-gcc", "simavr")
@pytest.mark.parametrize(("net", "seed"), NETS)
def test_on_an_avr_with_its_tables_in_flash(net, seed, tmp_path):
    Firmware(net(seed)).write(tmp_path)
    said, copied = on_avr(tmp_path, SELF_TEST, "model_self_test.c")
    assert "passed" in said
    assert copied == len("failed\n\0passed\n\0")


@needs("avr-gcc", "simavr")
def test_float_c_on_an_avr_with_its_tables_in_flash(tmp_path):
    c.write(program := small_lenet(), tmp_path)
    expected = predict(program, np.arange(784, dtype=np.float32)[None] % 256)[0, 3]
    main = f"""
    #include "model.h"
    static float input[784], logits[10];
    static int fails(void)
    {{
        for (int i = 0; i < 784; i++) input[i] = i % 256;
        model_predict(input, logits);
        return !(logits[3] > {expected - 1e-3} && logits[3] < {expected + 1e-3});
    }}
    #define FAILS fails()
    """
    said, copied = on_avr(tmp_path, main, "-lm")
    assert "passed" in said
    assert copied == len("failed\n\0passed\n\0")


@pytest.mark.slow
@needs("cmake", "make")
def test_cmake_builds_a_self_test_that_sees_a_changed_weight(tmp_path):
    Firmware(usual_net(0)).write(tmp_path / "net")
    (tmp_path / "main.c").write_text(ON_HOST)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(app C)\nadd_subdirectory(net)\n"
        "add_executable(app main.c)\ntarget_link_libraries(app PRIVATE bcdl::model)\n"
    )
    run(tmp_path, "sh", "-c", "cmake -B build && cmake --build build && build/app")
    source = tmp_path / "net" / "model.c"
    first = re.compile(r"(stream\[\d+\] FLASH = \{\s+)(\d+)")
    source.write_text(first.sub(lambda m: f"{m[1]}{int(m[2]) ^ 7}", source.read_text()))
    run(tmp_path, "sh", "-c", "cmake --build build --clean-first && ! build/app")


@needs("cmake", "make", "g++")
def test_cmake_serves_a_project_in_cxx_alone_and_needs_no_self_test(tmp_path):
    for name in ("model", "other"):
        Firmware(usual_net(0)).write(tmp_path / "net", name, name)
    (tmp_path / "net" / "other_self_test.c").unlink()
    (tmp_path / "net" / "mine.h").write_text("void mine(void);\n")
    call = "other_predict_int_with(input, outputs, scratch);"
    main = f'{SELF_TEST}#include "other.h"\nint main() {{ {call} return FAILS; }}\n'
    (tmp_path / "main.cpp").write_text(main)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(app CXX)\nadd_subdirectory(net)\n"
        "add_executable(app main.cpp)\ntarget_link_libraries(app PRIVATE bcdl::model bcdl::other)\n"
    )
    assert "Built target app" in run(tmp_path, "sh", "-c", "cmake -B b && make -C b && b/app")


@needs("avr-gcc")
@pytest.mark.parametrize(
    ("widths", "integer", "fits"),
    [([250], False, True), ([280], True, False), ([128] * 5, False, False)],
    ids=["fits", "one large array", "many that together lie past 64 kB"],
)
def test_what_an_avr_cannot_address_does_not_compile(widths, integer, fits, tmp_path):
    b, x = Builder(Signature((128,))), 0
    for width in widths:
        x = b.dense(x, width, largest=127, density=1)
    Firmware(measured(b.program())).write(tmp_path) if integer else c.write(b.program(), tmp_path)
    line = ["avr-gcc", "-mmcu=atmega2560", "-std=c99", "-fsyntax-only", "model.c"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode == 0, "Too large for an AVR" in done.stderr) == (fits, not fits)


@needs("g++")
def test_the_arduino_sketch_passes(tmp_path):
    Firmware(usual_net(0)).write(tmp_path, "table", "sensor")
    assert "name=sensor" in (tmp_path / "library.properties").read_text()
    (tmp_path / "main.cpp").write_text(
        "#include <stdio.h>\n"
        "struct { void begin(long) {} void println(const char *line) { puts(line); } } Serial;\n"
        '#include "examples/sensor_self_test/sensor_self_test.ino"\n'
        "int main() { setup(); loop(); }\n"
    )
    run(tmp_path, *STRICT, "-c", "sensor.c", "sensor_self_test.c")
    run(tmp_path, "g++", "-Wall", "-Werror", "-I.", "main.cpp", "sensor.o", "sensor_self_test.o")
    assert run(tmp_path, "./a.out") == "passed\n"


def test_the_command_measures_ranges_and_error_on_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    b = Builder(Signature((6, 6), "grey", pixels=True))
    b.dense(b.relu(b.dense(b.flatten(b.scale_pixels()), 8)), 3)
    Path("m.bcdl").write_bytes(content := encode(b.program()).content)
    export = ["export", "file=m.bcdl", "format=c", "integer=true"]
    assert "data" in refuse(*export)
    out = succeed(*export, "data=npz", f"data.path={save_data('d.npz')}", "name=rows", "out=fw")
    assert re.search(r"integer C +[\d.]+% +[\d.]+%", out)
    assert sha256(content).hexdigest() in Path("fw/rows.h").read_text()
    Path("fw/CMakeLists.txt").write_text("mine")
    succeed(*export, "data=npz", "data.path=d.npz", "name=again", "prefix=again", "out=fw")
    assert Path("fw/CMakeLists.txt").read_text() == "mine"
    assert "needs format=c" in refuse("export", "file=m.bcdl", "integer=true")


def test_the_command_takes_data_that_brings_its_own_net(tmp_path):
    b = Builder(Signature((400,), rate=8000), names=("high", "low"))
    b.dense(b.flatten(b.add(ops.LogMel(8000, 256, 192, 16, 14), 0)), 2)
    (file := tmp_path / "m.bcdl").write_bytes(encode(b.program()).content)
    data = ["data=audio_folder", f"data.path={save_tones(tmp_path / 'tones')}", "data.seconds=0.05"]
    out = succeed("export", f"file={file}", "format=c", "integer=true", *data, f"out={tmp_path}/fw")
    assert re.search(r"integer C +[\d.]+% +[\d.]+%", out)

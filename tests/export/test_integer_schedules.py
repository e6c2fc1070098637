"""Blocks, patches and shared buffers change the time and the RAM, and never a bit."""

from dataclasses import replace

import numpy as np
import pytest
from programs import Builder
from small_nets import branching_net, built, examples, measured, residual_net, small_net
from test_integer_c import hard_inputs, in_c
from test_integer_targets import SELF_TEST, linked, needs, on_avr, script

import bcdl
from bcdl.codec.file import encode
from bcdl.export.integer import Firmware
from bcdl.export.integer.layout import Layout
from bcdl.export.integer.patches import Move, chains, patched
from bcdl.export.integer.stencil import Stencil
from bcdl.export.integer.stream import Streams
from bcdl.graph import ops
from bcdl.graph.build import Build
from bcdl.graph.program import Signature

PADDED = {"padding": ((1, 1), (1, 1)), "weights": {"largest": 7, "density": 1}}
MAP = 16 * 24 * 24  # bytes


def resnet(side=24):
    b = Builder(Signature((side, side), "grey", pixels=True))
    x = b.relu(b.conv(b.scale_pixels(), 16, (3, 3), **PADDED))
    x = b.relu(
        b.add(ops.Add(), x, b.conv(b.relu(b.conv(x, 16, (3, 3), **PADDED)), 16, (3, 3), **PADDED))
    )
    x = b.add(
        ops.Pool("max", (2, 2), (2, 2)), b.relu(b.conv(x, 8, (3, 3), stride=(2, 2), **PADDED))
    )
    b.dense(b.flatten(x), 10, density=1)
    return measured(b.program())


def kinds(firmware):
    return {call.kind for call in firmware.layout.calls}


def test_a_residual_add_takes_no_third_buffer():
    assert 2 * MAP < Firmware(resnet()).ram < 2 * MAP + 500


@pytest.mark.parametrize("optimize", ["size", "speed"])
def test_a_file_keeps_its_setting_and_meets_its_ram_by_patches(optimize, tmp_path):
    program = replace(resnet(), build=Build(optimize, max_ram=MAP * 3 // 2))
    model = bcdl.CompressedModel(encode(program).content)
    firmware, other = model.to_integer(), model.to_integer(optimize="size")
    assert max(firmware.ram, other.ram) <= MAP * 3 // 2
    assert ("block" in kinds(firmware), "block" in kinds(other)) == (optimize == "speed", False)
    inputs, whole = hard_inputs(firmware.twin), Firmware(resnet()).twin
    np.testing.assert_array_equal(
        in_c(firmware, inputs, tmp_path), whole.predict_int(inputs).ravel()
    )


def test_the_middle_of_a_signal_has_no_padding_but_keeps_its_zero(tmp_path):
    b = Builder(Signature((1, 1, 200)))
    x = b.conv(b.conv(0, 8, (1, 3)), 8, (1, 3), padding=((0, 0), (1, 1)))
    b.conv(b.conv(x, 1, (1, 1)), 1, (1, 1))
    firmware = Firmware(built(measured(b.program()), share=0.45))
    assert sum(call.kind == "move" for call in firmware.layout.calls) > 2
    inputs = hard_inputs(firmware.twin)
    expected = firmware.twin.predict_int(inputs).ravel()
    np.testing.assert_array_equal(in_c(firmware, inputs, tmp_path), expected)


def depthwise():
    """Padded past the kernel's reach, strided, dilated, added to its input, and as an output."""
    b = Builder(Signature((21, 19, 3), "channels_last", pixels=True))
    weights = {"largest": 100, "density": 1, "row_steps": True}
    x = b.conv(b.scale_pixels(), 3, (3, 3), groups=3, padding=((4, 0), (1, 5)), weights=weights)
    x = b.relu(b.add(ops.Add(), x, b.conv(x, 3, (3, 3), groups=3, **PADDED)))
    b.conv(x, 3, (2, 5), groups=3, stride=(3, 2), dilation=(2, 1), weights=weights)
    return measured(b.program())


@pytest.mark.parametrize("share", [None, 0.8])
def test_a_depthwise_layer_slides_over_a_band_of_lines(share, tmp_path):
    firmware = Firmware(built(depthwise(), "speed", share))
    assert {type(call.step) for call in firmware.layout.calls} - {Move} == {Stencil}
    inputs = hard_inputs(firmware.twin)
    expected = firmware.twin.predict_int(inputs).ravel()
    np.testing.assert_array_equal(in_c(firmware, inputs, tmp_path), expected)


def test_patches_that_are_alike_share_a_row_of_the_table():
    twin = Firmware(resnet()).twin
    layouts = (Layout(patched(twin.steps, 3, count), Streams(), "size") for count in (4, 8))
    assert len({len(layout.table.rows) for layout in layouts}) == 1


def test_a_layer_with_no_room_for_blocks_does_not_slow_the_others():
    b = Builder(Signature((4, 12, 12)))
    x = b.add(ops.Activation("tanh"), b.conv(0, 12, (3, 3), **PADDED))
    b.conv(b.relu(b.conv(x, 2, (9, 9), **PADDED)), 8, (1, 1), **PADDED)
    program = measured(b.program())
    firmware = Firmware(replace(program, build=Build("speed", max_ram=4500)))
    assert [call.kind for call in firmware.layout.calls[:3]] == ["block", "lookup", "layer"]
    assert firmware.ram <= 4500


def test_the_other_setting_says_when_it_misses_the_files_budget(tmp_path):
    program = replace(resnet(), build=Build(max_flash=Firmware(resnet()).flash))
    assert "misses" not in Firmware(program).write(tmp_path).note
    assert (
        "misses the file's max_flash" in Firmware(program.optimized("speed")).write(tmp_path).note
    )


def test_a_setting_needs_no_ranges_and_must_be_known():
    model = bcdl.CompressedModel(encode(replace(resnet(), ranges=(), build=Build("speed"))).content)
    assert "block" in kinds(model.to_integer(examples(model.program)))
    with pytest.raises(bcdl.BcdlError, match="size or speed, not 'fast'"):
        model.to_integer(optimize="fast")


def test_where_flash_is_short_too_patches_must_save_more_than_they_cost():
    program = branching_net(2)
    tight = built(program, share=0.9)
    assert Firmware(tight).layout.is_patched
    both = replace(tight, build=tight.build._replace(max_flash=10**6))
    assert (
        Firmware(both).flash - Firmware(program).flash <= Firmware(program).ram - Firmware(both).ram
    )
    assert Firmware(both).flash < Firmware(tight).flash


def test_every_way_to_cut_a_net_gives_its_bits():
    ways = 0
    for program in [*map(branching_net, range(6)), *map(small_net, range(30))]:
        twin = Firmware(program).twin
        inputs = twin.quantize(examples(program, 2))
        expected = twin.predict_int(inputs)
        cuts = (
            patched(twin.steps, end, count) for end in chains(twin.steps) for count in (2, 3, 5, 9)
        )
        for steps in filter(None, cuts):
            np.testing.assert_array_equal(replace(twin, steps=steps).predict_int(inputs), expected)
            ways += 1
    assert ways > 50


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_quick_c_gives_the_bits_of_the_twin(seed, tmp_path):
    net = (branching_net, small_net)[seed % 3 == 1]
    firmware = Firmware(built(net(20 + seed), "speed", (None, 0.7)[seed % 2]))
    inputs = hard_inputs(firmware.twin)
    expected = firmware.twin.predict_int(inputs).ravel()
    np.testing.assert_array_equal(in_c(firmware, inputs, tmp_path), expected)


@needs("arm-none-eabi-gcc")
@pytest.mark.parametrize("core", ["cortex-m0", "cortex-m4"])
@pytest.mark.parametrize("seed", [1000, 1001])  # neither was fitted to
def test_quick_c_takes_less_than_is_printed_on_both_cores(seed, core, tmp_path):
    firmware = Firmware(built(branching_net(seed), "speed", (None, 0.8)[seed % 2]))
    figures = linked(firmware, tmp_path, core)
    assert figures.flash <= firmware.flash
    assert figures.ram <= firmware.ram


@pytest.mark.slow
@needs("arm-none-eabi-gcc")
@pytest.mark.parametrize(("optimize", "core"), [("size", "cortex-m0"), ("speed", "cortex-m4")])
def test_many_patches_take_less_than_is_printed(optimize, core, tmp_path):
    firmware = Firmware(built(residual_net(1000), optimize, 0.5))
    assert len(firmware.layout.calls) > 40
    figures = linked(firmware, tmp_path, core)
    assert figures.flash <= firmware.flash
    assert figures.ram <= firmware.ram


@pytest.mark.slow
@needs("arm-none-eabi-gcc")
@pytest.mark.parametrize(("core", "gain"), [("cortex-m0", 1.2), ("cortex-m4", 3)])
def test_speed_takes_fewer_instructions_and_about_as_many_as_are_printed(core, gain, tmp_path):
    counts = {}
    for optimize in ("size", "speed"):
        (firmware := Firmware(resnet().optimized(optimize))).write(tmp_path)
        inputs = firmware.twin.quantize(examples(firmware.twin.program, 1))
        counts[optimize] = script()["measure"](tmp_path, inputs, 10, core).instructions
        assert firmware.instructions[core] == pytest.approx(counts[optimize], rel=0.25)
    assert counts["size"] > gain * counts["speed"]


@needs("avr-gcc", "simavr")
def test_quick_c_in_patches_on_an_avr(tmp_path):
    firmware = Firmware(built(resnet(16), "speed", 0.72))
    assert {"block", "move"} <= kinds(firmware)
    assert firmware.layout.plain
    firmware.write(tmp_path)
    said, copied = on_avr(tmp_path, SELF_TEST, "model_self_test.c")
    assert "passed" in said
    assert copied == len("failed\n\0passed\n\0")

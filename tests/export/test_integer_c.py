"""Integer C against its numpy twin, and the twin against floats."""

import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from programs import Builder, residual, several_ports, small_lenet
from runtimes import STRICT, build_and_run
from small_nets import branching_net, examples, measured, small_net, sound_net, usual_net

import bcdl
from bcdl.codec.file import encode
from bcdl.export.integer import Firmware
from bcdl.graph import ops
from bcdl.graph.interpreter import predict
from bcdl.graph.program import Signature, Usual
from bcdl.graph.weights import Weights
from bcdl.tasks.task import Task

SANITISED = ("-O1", "-fsanitize=undefined,address", "-fno-sanitize-recover=all")
DRIVER = """
#include <stdio.h>
#include <string.h>
#include "model.h"
int main(void) {
    static model_input_t input[MODEL_INPUT_SIZE];
    static int32_t outputs[MODEL_OUTPUT_SIZE], again[MODEL_OUTPUT_SIZE];
    int32_t scratch[MODEL_SCRATCH_BYTES / 4];
    while (fread(input, sizeof input, 1, stdin)) {
        memset(scratch, 0xa5, sizeof scratch);
        model_predict_int(input, outputs);
        model_predict_int_with(input, again, scratch);
        if (memcmp(outputs, again, sizeof again)) return 1;
        fwrite(outputs, sizeof outputs, 1, stdout);
    }
    return 0;
}
"""


def in_c(firmware, inputs, folder):
    firmware.write(folder)
    return np.frombuffer(build_and_run(folder, DRIVER, *SANITISED, stdin=inputs.tobytes()), "i4")


def hard_inputs(twin):
    """Usual ones, and ones at the ends of the type, as are those that make the largest sums."""
    ends, size = np.array(twin.input.limits, twin.input.kind), twin.input.size
    extreme = np.random.default_rng(0).choice(ends, (4, size))
    tones = [ends[np.arange(size) // period % 2] for period in (1, 2, 7)]
    usual = twin.quantize(examples(twin.program, 6))
    return np.vstack([usual, extreme, *tones, ends[:, None].repeat(size, 1), 0 * usual[:1]])


@pytest.mark.slow
@settings(max_examples=14)
@given(st.sampled_from([small_net, small_net, usual_net, branching_net]), st.integers(0, 10**6))
@example(sound_net, 0)
@example(sound_net, 1)
def test_c_gives_the_bits_of_its_twin(tmp_path_factory, net, seed):
    firmware = Firmware(net(seed))
    inputs = hard_inputs(firmware.twin)
    got = in_c(firmware, inputs, tmp_path_factory.mktemp("c"))
    np.testing.assert_array_equal(got, firmware.twin.predict_int(inputs).ravel())


def test_the_largest_weights_on_the_largest_inputs_do_not_overflow(tmp_path):
    b = Builder(Signature((3000,)))
    values = np.int32([[32767], [-32767]]).repeat(3000, 1)
    b.add(ops.Dense(Weights(values, np.float32([2**-20]), np.zeros(2, "f"), 1.0)), 0)
    firmware = Firmware(measured(b.program()))
    twin, inputs = firmware.twin, np.full((1, 3000), -32768, np.int16)
    exact = predict(twin.program, (inputs - twin.offsets) / twin.gains)[0]
    np.testing.assert_allclose(in_c(firmware, inputs, tmp_path) * twin.output_scales, exact, 0.05)


@pytest.mark.parametrize("net", [small_net, usual_net])
def test_the_twin_is_close_to_floats(net):
    def miss(program):
        x = examples(program)
        exact = predict(program, x)
        return np.std(Firmware(program).twin.predict(x) - exact) / (np.std(exact) or 1)

    misses = [miss(net(seed)) for seed in range(24)]
    assert np.median(misses) < 0.02
    assert max(misses) < 0.15


@pytest.mark.parametrize("frame", [16, 256, 1024])
def test_levels_of_sound_are_within_a_step_of_the_floats(frame):
    b = Builder(Signature((2048,), rate=8000))
    b.add(ops.LogMel(8000, frame, frame // 2, 7, 2 * frame.bit_length() - 4), 0)
    program = measured(b.program())
    x = examples(program)
    misses = np.abs(Firmware(program).twin.predict(x) - predict(program, x))
    assert np.quantile(misses, 0.9) < 1 / 8
    assert misses.max() < 1


def test_model_quantize_gives_the_cells_of_the_twin(tmp_path):
    firmware = Firmware(usual_net(0))
    firmware.write(tmp_path)
    raw = examples(firmware.twin.program, 1)
    raw[0, :4] = np.nan, np.inf, -np.inf, 1e30
    main = """
    #include <stdio.h>
    #include "model.h"
    int main(void) {
        static float raw[MODEL_INPUT_SIZE];
        static model_input_t input[MODEL_INPUT_SIZE], whole[MODEL_INPUT_SIZE];
        const int32_t multipliers[] = MODEL_INPUT_MULTIPLIERS, shifts[] = MODEL_INPUT_SHIFTS;
        const int32_t offsets[] = MODEL_INPUT_OFFSETS;
        if (!fread(raw, sizeof raw, 1, stdin)) return 1;
        model_quantize(raw, input);
        for (int i = 0; i < MODEL_INPUT_SIZE; i++)
            whole[i] = (model_input_t)(((int64_t)-1 * multipliers[i] >> shifts[i]) + offsets[i]);
        return !fwrite(input, sizeof input, 1, stdout) || !fwrite(whole, sizeof whole, 1, stdout);
    }
    """
    written = build_and_run(tmp_path, main, *SANITISED, stdin=raw.tobytes())
    cells, whole = np.frombuffer(written, np.int16).reshape(2, 1, -1)
    np.testing.assert_array_equal(cells, firmware.twin.quantize(raw))
    np.testing.assert_allclose(whole, firmware.twin.quantize(-np.ones_like(raw)), atol=2)


def test_a_file_keeps_its_ranges():
    program = measured(residual())
    model = bcdl.CompressedModel(encode(program).content)
    assert model.program.ranges == program.ranges
    x = examples(program, 3)
    np.testing.assert_array_equal(
        model.to_integer().twin.predict(x), Firmware(program).twin.predict(x)
    )


def test_what_has_no_integer_form_is_refused_by_name():
    b = Builder(Signature((2, 4, 4)))
    b.add(ops.Divide(), 0, b.add(ops.Activation("sigmoid"), 0))
    with pytest.raises(bcdl.BcdlError, match=r"Divide \(op 2 .* no integer form"):
        Firmware(measured(b.program()))
    with pytest.raises(bcdl.BcdlError, match="takes one input"):
        Firmware(several_ports())
    with pytest.raises(bcdl.BcdlError, match="no activation ranges"):
        Firmware(small_lenet())


GATED = [(ops.Activation("sigmoid"), (3, 1, 1)), (ops.Activation("tanh"), (3, 5, 4))]
RESAMPLINGS = [
    ops.Resize("nearest", (10, 8)),
    ops.Resize("linear", (7, 9)),
    ops.Resize("linear_corners", (3, 11)),
    ops.Pad("reflect", ((2, 0), (1, 3))),
    ops.Pad("constant", ((0, 1), (2, 0)), 0.5),
]


@pytest.mark.parametrize("wide", [False, True])
def test_gates_and_resamplings_each_as_an_output_of_its_own(wide, tmp_path):
    b = Builder(Signature((5, 4, 3), "channels_last", pixels=True))
    x = b.scale_pixels()  # whose zero lies between two bytes
    for gate, (channels, *sides) in GATED:
        y = b.conv(x, channels, (6 - sides[0], 5 - sides[1]))
        b.add(ops.Output(b.shape(x)), b.add(ops.Multiply(), b.add(gate, y), x))
    for op in RESAMPLINGS:
        b.add(ops.Output(op.shape(b.shape(x))), b.add(op, x))
    b.add(ops.Output((4,)), b.add(ops.Softmax(log=False), b.dense(b.flatten(x), 4)))
    b.dense(b.flatten(x), 2)
    program = measured(b.program())
    firmware, raw = Firmware(program, wide=wide), examples(program)
    *found, logits = firmware.twin.predict(raw)
    chances = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    for ours, exact in zip([*found, chances], predict(program, raw), strict=True):
        assert np.abs(ours - exact).max() < 0.02 * np.ptp(exact)

    inputs = firmware.twin.quantize(raw)
    written = in_c(firmware, inputs, tmp_path).reshape(len(raw), -1)
    np.testing.assert_array_equal(written, firmware.twin.predict_int(inputs))
    macros = dict(
        re.findall(r"#define MODEL_OUTPUT_4_(\w+) (.*?)f?\n", (tmp_path / "model.h").read_text())
    )
    fourth = written[:, int(macros["START"]) :][:, : int(macros["SIZE"])] * float(macros["SCALE"])
    np.testing.assert_allclose(fourth, found[3].reshape(len(raw), -1), 1e-6)


def test_a_last_softmax_is_left_off():
    b = Builder(Signature((6,)))
    b.dense(0, 3)
    logits = measured(b.program())
    b.add(ops.Softmax(log=False), 1)
    twin, x = Firmware(measured(b.program())).twin, examples(logits)
    assert twin.left_off
    np.testing.assert_allclose(twin.predict(x), predict(logits, x), atol=0.01)


def test_two_models_share_a_folder_and_a_program(tmp_path):
    names = measured(residual())
    Firmware(names).write(tmp_path, "cats", "cats")
    Firmware(usual_net(0)).write(tmp_path, "table", "table")
    (tmp_path / "main.c").write_text('#include "cats.h"\n#include "table.h"\nint main(void) {}\n')
    subprocess.run([*STRICT, *tmp_path.glob("*.c")], cwd=tmp_path, check=True)


def a_price_and_a_rate(task):
    b = Builder(Signature((6,)))
    y = b.dense(b.relu(b.dense(0, 8)), 2)
    b.add(ops.Affine(np.float32([2**18, 2**-4]), np.float32([2**19, 0.5])), y)
    return measured(replace(b.program(), task=task))


@pytest.mark.parametrize("task", [Task("regression"), None])
def test_quantities_of_unlike_sizes_get_a_scale_each(task, tmp_path):
    program = a_price_and_a_rate(task)
    firmware, x = Firmware(program), examples(program)
    firmware.write(tmp_path)
    main = """
    #include <stdio.h>
    #include "model.h"
    int main(void) {
        const float scales[] = MODEL_OUTPUT_SCALES;
        model_input_t input[MODEL_INPUT_SIZE];
        int32_t outputs[2];
        while (fread(input, sizeof input, 1, stdin)) {
            model_predict_int(input, outputs);
            for (int i = 0; i < 2; i++) printf("%.9g ", (double)(outputs[i] * scales[i]));
        }
        return 0;
    }
    """
    written = build_and_run(tmp_path, main, *SANITISED, stdin=firmware.twin.quantize(x).tobytes())
    found, exact = np.float32(written.split()).reshape(-1, 2), predict(program, x)
    np.testing.assert_allclose(found, firmware.twin.predict(x), 1e-6)
    assert (np.abs(found - exact) < 0.01 * exact.std(0)).all()


def test_examples_for_ranges_are_checked_as_those_to_predict_are():
    program = small_lenet()
    signature = replace(program.signature, usual=Usual(0, 30, 255))
    model = bcdl.CompressedModel(encode(replace(program, signature=signature)).content)
    with pytest.raises(bcdl.BcdlError, match="no other scaling"):
        model.to_integer(examples(program) / 255)
    with pytest.raises(bcdl.BcdlError, match="at least 8 examples"):
        model.to_integer(examples(program, 1))
    with pytest.raises(bcdl.BcdlError):
        model.to_integer(["a"])
    with pytest.raises(bcdl.BcdlError, match="Call quantize first"):
        Firmware(measured(program)).twin.predict_int([[1, 2]])

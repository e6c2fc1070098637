"""Integer C follows its file where one scale would not do: offsets, unlike units, and bytes."""

from dataclasses import replace

import numpy as np
import pytest
from programs import Builder
from runtimes import build_and_run
from test_integer_c import SANITISED, hard_inputs, in_c

from bcdl.codec.file import decode, encode
from bcdl.export.integer import Firmware
from bcdl.graph import ops
from bcdl.graph.interpreter import predict
from bcdl.graph.program import Signature
from bcdl.graph.ranges import with_ranges
from bcdl.graph.weights import Weights, along_channels
from bcdl.tasks.task import Task

SAME = {"padding": ((1, 1), (1, 1))}


def stored(program):
    """With what a file keeps of its ranges, which is all."""
    read = decode(encode(program).content).model
    measured = {key: getattr(read, key) for key in ("ranges", "byte_range", "extents")}
    assert measured == {key: getattr(program, key) for key in measured}
    return replace(program, **measured)


def normal(*shape):
    return np.random.default_rng(1).standard_normal((400, *shape), np.float32)


def in_units(b, shape, means, spreads, largest=30):
    """Weights that were trained on raw features: each column undoes its feature's unit."""
    columns = along_channels(np.float32(spreads), len(shape) - 1)
    values = np.rint(b.rng.uniform(-largest, largest, shape) * columns.max() / columns)
    step = np.exp2(-np.rint(np.log2(largest * columns.max() * values[0].size ** 0.5)))
    bias = -step * (values * along_channels(np.float64(means), len(shape) - 1))
    bias = np.rint(64 * bias.reshape(shape[0], -1).sum(1)) / 64
    return Weights(values.astype(np.int32), np.float32([step]), np.float32(bias), 1 / 64)


def many_levels_below_zero():
    b, means = Builder(Signature((600,))), np.random.default_rng(0).uniform(-40, -20, 600)
    first = ops.Dense(in_units(b, (12, 600), means, np.full(600, 0.4), largest=2000))
    b.dense(b.relu(b.add(first, 0)), 3, density=1)
    return b, means + 0.4 * normal(600)


def a_year_a_pressure_and_a_share():
    b, means, spreads = Builder(Signature((3,))), [2020, 101_325, 0.5], [3, 40, 0.1]
    b.dense(b.relu(b.add(ops.Dense(in_units(b, (12, 3), means, spreads)), 0)), 3, density=1)
    return b, means + spreads * normal(3)


def two_branches_of_one_table():
    b, spreads = Builder(Signature((4,))), np.array([900, 1, 800, 1])
    halves = []
    for mask in (np.arange(4) < 2, np.arange(4) >= 2):
        layer = ops.Dense(in_units(b, (2, 2), [50_000, 7], spreads[mask]))
        halves.append(b.add(layer, b.add(ops.Take(mask), 0)))
    b.add(ops.Concat(), *halves)
    return b, [50_000, 7] * 2 + spreads * normal(4)


def sensors_with_their_channels_last():
    b, spreads = Builder(Signature((20, 2))), [1000, 1]
    x = b.add(ops.Permute((20, 2), (1, 0), (2, 1, 20)), 0)
    conv = ops.Conv(in_units(b, (6, 2, 1, 3), [0, 0], spreads), padding=((0, 0), (1, 1)))
    weights = replace(conv.weights, values=conv.weights.values * np.int32([0, 1])[:, None, None])
    small_alone = b.add(replace(conv, weights=weights), x)
    b.dense(b.flatten(b.relu(b.add(ops.Add(), small_alone, b.add(conv, x)))), 3)
    return b, spreads * normal(20, 2)


def a_warm_map():
    b = Builder(Signature((2, 6, 6)))
    x = b.add(ops.Conv(in_units(b, (4, 2, 3, 3), [300, 290], [0.5, 0.5], largest=2000)), 0)
    b.dense(b.flatten(b.relu(x)), 3)
    return b, np.reshape([300, 290], (2, 1, 1)) + 0.5 * normal(2, 6, 6)


def a_hidden_offset():
    b = Builder(Signature((300,)))
    x = b.relu(b.add(ops.Affine(np.float32([1]), np.float32([40])), b.relu(0)))
    b.dense(b.relu(b.add(ops.Dense(in_units(b, (8, 300), [40.4] * 300, [0.6] * 300)), x)), 3)
    return b, normal(300)


def scaled(b, x, scale, shift=0):
    return b.add(ops.Affine(*np.float32(np.broadcast_arrays([scale], [shift])).reshape(2, -1)), x)


def boxes_and_scores(b):
    x = b.relu(b.conv(0, 8, (3, 3), **SAME))
    boxes, scores = (b.conv(x, n, (1, 1), weights={"density": 1}) for n in (4, 2))
    return b.add(ops.Concat(), scaled(b, boxes, 640), b.add(ops.Activation("sigmoid"), scores))


def a_detector_with_its_channels_last():
    b = Builder(Signature((3, 5, 5)))
    b.add(ops.Permute((6, 25), (1, 0), (25, 1, 6)), boxes_and_scores(b))
    return b, normal(3, 5, 5)


def a_detector_with_two_heads():
    b = Builder(Signature((3, 5, 5)))
    b.add(ops.Concat(), b.flatten(boxes_and_scores(b)), b.flatten(boxes_and_scores(b)))
    return b, normal(3, 5, 5)


def a_price_and_a_rate_that_are_never_negative():
    b = Builder(Signature((6,)))
    b.relu(scaled(b, b.dense(0, 2, density=1), [2**18, 2**-4], [2**17, 2**-5]))
    return b, normal(6)


def a_pressure_that_hardly_moves():
    b = Builder(Signature((6,)))
    scaled(b, b.dense(0, 2, density=1), 4, 101_325)
    return b, normal(6)


@pytest.mark.parametrize(
    "net",
    [
        many_levels_below_zero,
        a_year_a_pressure_and_a_share,
        two_branches_of_one_table,
        sensors_with_their_channels_last,
        a_warm_map,
        a_hidden_offset,
        a_detector_with_its_channels_last,
        a_detector_with_two_heads,
        a_price_and_a_rate_that_are_never_negative,
        a_pressure_that_hardly_moves,
    ],
)
def test_each_output_is_kept(net, tmp_path):
    b, x = net()
    known, new = np.split(np.float32(x), [300])
    program = with_ranges(replace(b.program(), task=Task("regression")), known)
    firmware = Firmware(stored(program))
    twin, exact = firmware.twin, predict(program, new)
    assert (np.abs(twin.predict(new) - exact).mean(0) < 0.04 * exact.std(0)).all()
    inputs = np.vstack([twin.quantize(new[:3]), hard_inputs(twin)])
    np.testing.assert_array_equal(
        in_c(firmware, inputs, tmp_path), twin.predict_int(inputs).ravel()
    )


def image_net():
    b = Builder(Signature((2, 6, 6)))
    b.dense(b.flatten(b.relu(b.conv(0, 4, (3, 3), **SAME))), 3)
    return b.program(), np.random.default_rng(0).integers(0, 256, (64, 2, 6, 6), np.uint8)


@pytest.mark.parametrize(
    "prepared",
    [lambda x: x, np.float32, lambda x: x / 255, lambda x: (x / 255 - 0.1307) / 0.3081],
    ids=["uint8", "floats", "over 255", "standardised"],
)
def test_inputs_that_were_bytes_go_in_as_bytes(prepared, tmp_path):
    program, images = image_net()
    firmware = Firmware(stored(with_ranges(program, prepared(images))))
    twin, raw = firmware.twin, np.float32(prepared(images))
    exact = predict(program, raw)
    assert np.std(twin.predict_int(images) * twin.output_scales - exact) < 0.02 * exact.std()
    firmware.write(tmp_path)
    main = """
    #include <stdio.h>
    #include "model.h"
    int main(void) {
        float raw[MODEL_INPUT_SIZE];
        uint8_t image[MODEL_INPUT_SIZE];
        int32_t outputs[MODEL_OUTPUT_SIZE];
        if (!fread(raw, sizeof raw, 1, stdin)) return 1;
        model_quantize(raw, image);
        model_predict_int(image, outputs);
        fwrite(image, sizeof image, 1, stdout);
        return !fwrite(outputs, sizeof outputs, 1, stdout);
    }
    """
    written = build_and_run(tmp_path, main, *SANITISED, stdin=raw[0].tobytes())
    assert written == images[0].tobytes() + twin.predict_int(images[:1]).tobytes()


@pytest.mark.parametrize("prepared", [lambda x: x % 2, lambda x: x % 6 / 5, lambda x: x % 40])
def test_flags_fifths_and_small_counts_are_no_bytes(prepared):
    program, images = image_net()
    twin = Firmware(with_ranges(program, prepared(np.float32(images)))).twin
    assert twin.input.kind == np.int16

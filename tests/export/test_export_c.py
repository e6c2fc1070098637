import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from programs import NAMES, Builder, every_op, inputs_for, residual, small_lenet
from runtimes import STRICT, build_and_run, in_c

from bcdl import BcdlError
from bcdl.export import c
from bcdl.graph import ops
from bcdl.graph.interpreter import predict
from bcdl.graph.program import Column, Signature
from bcdl.tasks.task import Task


def symbols(folder, *options):
    """The lines that `nm` prints for the model, split into fields."""
    subprocess.run([*STRICT, "-fno-stack-protector", "-c", "model.c"], cwd=folder, check=True)
    listing = subprocess.check_output(["nm", *options, "model.o"], cwd=folder, text=True)
    return [line.split() for line in listing.splitlines()]


@pytest.mark.slow
def test_stays_inside_its_arrays(tmp_path):
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    program = every_op()
    x = inputs_for(program, 1)
    np.testing.assert_allclose(in_c(program, x, tmp_path, flags), predict(program, x), atol=1e-3)


def test_needs_only_the_parts_of_libm_that_its_ops_use(tmp_path):
    b = Builder(Signature((5,)))
    b.add(ops.Activation("tanh"), b.dense(b.relu(b.dense(0, 4)), 3))
    c.write(b.program(), tmp_path)
    assert symbols(tmp_path, "--undefined-only") == [["U", "tanhf"]]


def test_footprint_is_what_the_compiler_lays_out(tmp_path):
    footprint = c.write(small_lenet(), tmp_path)
    sizes = symbols(tmp_path, "--print-size", "--defined-only")
    assert footprint.flash == sum(int(size, 16) for _, size, kind, _ in sizes if kind == "r")
    assert footprint.ram == sum(int(size, 16) for _, size, kind, _ in sizes if kind == "b")
    assert footprint.files == [tmp_path / "model.c", tmp_path / "model.h"]


def test_a_pooled_convolution_holds_one_unpooled_channel(tmp_path):
    assert c.write(small_lenet(), tmp_path).ram == 4 * (28 * 28 + 24 * 24 + 5 * 12 * 12)


def test_ram_does_not_grow_with_depth(tmp_path):
    b = Builder(Signature((50,)))
    x = b.dense(0, 50)
    for _ in range(10):
        x = b.relu(b.add(ops.Add(), x, b.dense(b.relu(b.dense(x, 50)), 50)))
    assert c.write(b.program(), tmp_path).ram == 4 * (2 * 50 + 1)


@pytest.mark.parametrize(
    ("largest", "density", "low", "high"),
    [(127, 1, 10_000, 10_000), (127, 0.6, 10_000, 10_000), (900, 1, 20_000, 20_000),
     (127, 0.1, 1_800, 2_600), (900, 0.6, 17_000, 19_000)],
)  # fmt: skip
def test_weights_take_the_smaller_storage(largest, density, low, high, tmp_path):
    b = Builder(Signature((100,)))
    b.dense(0, 100, largest=largest, density=density)
    assert low <= c.write(b.program(), tmp_path).flash - 4 * 101 <= high


def test_sparse_gaps_around_the_width_of_a_byte(tmp_path):
    gaps = [0, 1, 254, 255, 256, 510, 511, 766]
    values = np.zeros((len(gaps), 1600), np.int32)
    for row, gap in enumerate(gaps):
        values[row, [gap, 2 * gap]] = [3, -5]
    b = Builder(Signature((1600,)))
    b.add(ops.Dense(replace(b.weights(values.shape), values=values)), 0)
    x = inputs_for(b.program(), 2)
    np.testing.assert_allclose(in_c(b.program(), x, tmp_path), predict(b.program(), x), atol=1e-6)


def test_class_names_stay_text_and_two_prefixes_link_together(tmp_path):
    c.write(residual(), tmp_path, prefix="Pets_2")
    c.write(residual(), tmp_path / "other")
    main = """
#include <stdio.h>
#include "model.h"
#include "other/model.h"
int main(void) {
    static float input[PETS_2_INPUT_SIZE], first[PETS_2_OUTPUT_SIZE], second[MODEL_OUTPUT_SIZE];
    Pets_2_predict(input, first);
    model_predict(input, second);
    for (int i = 0; i < PETS_2_OUTPUT_SIZE; i++) printf("%s|", Pets_2_class_names[i]);
    return first[0] != second[0];
}
"""
    assert build_and_run(tmp_path, main, "other/model.c").decode() == "|".join([*NAMES, ""])
    assert (tmp_path / "model.c").read_bytes().isascii()


def test_two_models_cannot_share_a_prefix(tmp_path):
    c.write(small_lenet(), tmp_path, name="first")
    with pytest.raises(BcdlError, match=r"first\.h in that folder has the prefix"):
        c.write(residual(), tmp_path, prefix="Model", name="second")
    c.write(residual(), tmp_path / "apart", name="second")
    (tmp_path / "both.c").write_text('#include "first.h"\n#include "apart/second.h"\n')
    done = subprocess.run([*STRICT, "-c", "both.c"], cwd=tmp_path, capture_output=True, text=True)
    assert "Another model has the prefix model too" in done.stderr


@pytest.mark.parametrize("name", ["a\0b", "é" * 2048])
def test_a_name_that_c_cannot_hold_is_refused(name, tmp_path):
    b = Builder(Signature((2,)), names=(name, "dog"))
    b.relu(0)
    with pytest.raises(BcdlError, match="Rename the class"):
        c.write(b.program(), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("prefix", ["", "2nd", "my-model", "a b", "_x", "é", "ok\n", "../x"])
def test_a_bad_prefix_is_refused(prefix, tmp_path):
    with pytest.raises(BcdlError, match="cannot start a C name"):
        c.write(residual(), tmp_path, prefix)


def test_the_header_says_how_to_fill_the_input_and_read_the_outputs(tmp_path):
    columns = (Column("age */ x"), Column("town", ("Ely", "Wells")), Column("pulse"))
    b = Builder(Signature((4,), columns=columns))
    b.dense(b.add(ops.Take(np.array([True, False, False, True])), 0), 2, density=1, largest=999)
    c.write(replace(b.program(), task=Task("multilabel", ("ill", "old\n"))), tmp_path)
    header = (tmp_path / "model.h").read_text()
    for line in [
        r'input[0]: "age \052\057 x"' + "\n",
        'input[2]: "town=Wells", pruned away',
        "2 of the 4 values of input were pruned away",
        "   1-2 */",
        "Task: multilabel. Each output is a label's logit. The label applies above 0.",
        r'logits[1]: "old\012"',
    ]:
        assert line in header
    assert symbols(tmp_path)  # it compiles


def test_needs_no_torch(tmp_path):
    script = f"""
import pathlib, sys
sys.modules["torch"] = None
from bcdl.export import c
from programs import residual
c.write(residual(), pathlib.Path({str(tmp_path)!r}))
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=True)
    assert "void model_predict(const float *input, float *logits);" in (
        (tmp_path / "model.h").read_text()
    )

"""Each function exports a program into a folder, and runs a batch through what was written."""

import subprocess
from math import prod

import numpy as np
import onnxruntime
import torch
from programs import listed

from bcdl.export import c, onnx, pt2
from bcdl.export.footprint import ports

STRICT = ["cc", "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
DRIVER = """
#include <stdio.h>
#include "model.h"
int main(void) {{
    static float {arrays};
    while ({reads}) {{
        model_predict({arguments});
        {writes}
    }}
    return 0;
}}
"""


def one_or_all(outputs):
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


def build_and_run(folder, main, *flags, stdin=b""):
    (folder / "main.c").write_text(main)
    subprocess.run([*STRICT, *flags, "main.c", "model.c", "-lm"], cwd=folder, check=True)
    done = subprocess.run([folder / "a.out"], input=stdin, stdout=subprocess.PIPE, check=True)
    return done.stdout


def in_c(program, x, folder, flags=("-O3",), others=()):
    c.write(program, folder)
    inputs, outputs = map(list, ports(program))
    driver = DRIVER.format(
        arrays=", ".join(
            f"{a}[MODEL_{a.replace('logits', 'output').upper()}_SIZE]" for a in inputs + outputs
        ),
        reads=" && ".join(f"fread({a}, sizeof {a}, 1, stdin)" for a in inputs),
        arguments=", ".join(inputs + outputs),
        writes=" ".join(f"fwrite({a}, sizeof {a}, 1, stdout);" for a in outputs),
    )
    rows = np.hstack([batch.reshape(len(x), -1) for batch in (x, *others)])
    written = np.frombuffer(build_and_run(folder, driver, *flags, stdin=rows.tobytes()), np.float32)
    shapes = program.output_shapes
    parts = np.hsplit(
        written.reshape(len(x), -1), np.cumsum([prod(shape) for shape in shapes[:-1]], dtype=int)
    )
    return one_or_all([y.reshape(len(x), *shape) for y, shape in zip(parts, shapes, strict=True)])


def open_session(path, optimised=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.optimized_model_filepath = str(optimised or "")
    return onnxruntime.InferenceSession(path, options)


def in_onnxruntime(program, x, folder, others=()):
    [path] = onnx.write(program, folder).files
    inputs, outputs = map(list, ports(program))
    return one_or_all(open_session(path).run(outputs, dict(zip(inputs, (x, *others), strict=True))))


def in_torch(program, x, folder, others=()):
    [path] = pt2.write(program, folder).files
    outputs = torch.export.load(path).module()(*map(torch.from_numpy, (x, *others)))
    return one_or_all([y.numpy() for y in listed(outputs)])

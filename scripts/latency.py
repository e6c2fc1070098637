"""Times each file against its dense LeNet in onnxruntime, on one thread, and prints a table.

A file with a convolution is compared with LeNet-5, and any other with LeNet-300-100.
"""

import argparse
import tempfile
from dataclasses import replace
from math import prod
from pathlib import Path
from time import perf_counter

import numpy as np
import onnxruntime
import torch

import bcdl
from bcdl.capture.lower import lower
from bcdl.export import onnx
from bcdl.graph.ops import Conv
from bcdl.graph.program import Program
from bcdl.nets.lenet import LeNet5, LeNet300

BATCHES = (1, 256)
HEADER = (
    "| File | Dense net | Multiply-adds: dense | compressed | Batch | µs a call: dense "
    "| compressed | Speed-up |\n|---|---|--:|--:|--:|--:|--:|--:|"
)


def dense_twin(program: Program) -> tuple[str, Program]:
    """The unpruned net, untrained: onnxruntime's time does not depend on the weights' values."""
    convolves = any(isinstance(layer, Conv) for layer in program.layers.values())
    name, net = ("LeNet-5", LeNet5) if convolves else ("LeNet-300-100", LeNet300)
    shape = program.signature.net_shape
    example = torch.zeros(1, *shape)
    dense = lower(net(shape, prod(program.output_shape)), example, program.signature)
    rounded = {
        index: replace(
            layer.weights,
            values=np.rint(layer.weights.values * 512).astype(np.int32),
            step=layer.weights.step / 512,
        )
        for index, layer in dense.layers.items()
    }
    return name, dense.with_weights(rounded)


def open_session(program: Program) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        (path,) = onnx.write(program, Path(folder)).files
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def microseconds(programs: list[Program], batch: int, rounds: int) -> list[float]:
    """The median time of a call. The programs take turns, so that other load falls on all alike."""
    sessions = [open_session(program) for program in programs]
    shape = (batch, *programs[0].signature.shape)
    feed = {"input": np.random.default_rng(0).integers(0, 256, shape).astype(np.float32)}
    seconds = np.empty((rounds, len(sessions)))
    for turn, index in np.ndindex(seconds.shape):
        sessions[index].run(None, feed)  # brings its weights back into the cache
        start = perf_counter()
        sessions[index].run(None, feed)
        seconds[turn, index] = perf_counter() - start
    return (1e6 * np.median(seconds, axis=0)).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE.bcdl")
    parser.add_argument("--rounds", type=int, default=200, help="timed calls of each model")
    arguments = parser.parse_args()
    print(f"onnxruntime {onnxruntime.__version__}, one thread, median of {arguments.rounds}\n")
    print(HEADER)
    for path in arguments.files:
        small = bcdl.load(path).program
        name, dense = dense_twin(small)
        for batch in BATCHES:
            before, after = microseconds([dense, small], batch, arguments.rounds)
            print(
                f"| {path.stem} | {name} | {dense.macs:,} | {small.macs:,} | {batch} "
                f"| {before:,.0f} | {after:,.0f} | {before / after:.1f}x |",
                flush=True,
            )


if __name__ == "__main__":
    main()

"""`bcdl inspect`: what a file takes and gives, and where its bytes go."""

from collections.abc import Iterable

import numpy as np

from bcdl.codec.grids import Grid
from bcdl.codec.state import GRAPH, Entry, State
from bcdl.codec.widths import Widths
from bcdl.errors import printable
from bcdl.graph.program import Program
from bcdl.graph.shrink import unused_inputs
from bcdl.graph.weights import Weights
from bcdl.runs.config.schema import Config
from bcdl.runs.store.sources import open_model
from bcdl.runs.terminal import listed, print_table, shown
from bcdl.tasks.task import Task


def main(config: Config) -> None:
    model = open_model(config.file)
    stored = model.stored
    kind = "weights only" if isinstance(stored, State) else "with its graph"
    print(f"{shown(str(config.file))}: {model.nbytes:,} bytes, format {model.content[2]}, {kind}\n")
    print(f"Check: {model.check or 'none is stored, as the file is from before version 3.'}")
    print(f"Task: {_task(model.task)}")
    if model.runtime:
        print(f"Made for: runtime={model.runtime}")
    if model.attachments:
        print(f"Carries: {', '.join(model.attachments)}")
    layers = _of_state(stored) if isinstance(stored, State) else _of_program(stored)
    rows = [
        [
            printable(name),
            shape,
            f"{np.count_nonzero(weights.values):,}",
            str(weights.bits),
            f"{size:,}",
            f"{8 * size / weights.values.size:.2f}",
        ]
        for (name, shape, weights), size in zip(layers, model.layer_bytes, strict=True)
    ]
    rest = ["all else", "", "", "", f"{model.nbytes - sum(model.layer_bytes):,}", ""]
    print()
    header = ["layer", "shape", "nonzero", "bits", "bytes", "coded bits a weight"]
    print_table(header, [*rows, rest], left=2)


def _task(task: Task | None) -> str:
    if task is None:
        return "not stated"
    gives = "values" if task.has_quantities else "logits"
    names = f", of {listed(task.names)}" if task.names else ""
    return f"{task.kind}, as {'probabilities' if task.probabilities else gives}{names}"


def _of_program(program: Program) -> list[tuple[str, str, Weights]]:
    signature = program.signature
    names = [f"{printable(key)}: " for key in program.keywords] or [""] * len(program.input_shapes)
    inputs = (name + _shape(shape) for name, shape in zip(names, program.input_shapes, strict=True))
    print(f"Takes: {', '.join(inputs)}{', as pixels from 0 to 255' if signature.pixels else ''}")
    if signature.rate:
        print(f"Sound: one channel of 16-bit values, at {signature.rate:,} samples a second")
    if usual := signature.usual:
        print(f"Usual inputs: about {usual.low:.3g} to {usual.high:.3g}, mean {usual.mean:.3g}")
    unused = unused_inputs(program)[0].ravel()
    if features := signature.feature_names:
        print(f"Features: {listed(features)}")
        gone = np.array(features)[unused.reshape(len(features), -1).all(1)]
        print(f"Pruned away: {listed(gone.tolist()) or 'none'}")
    elif unused.any():
        print(f"Pruned away: {unused.sum():,} of {len(unused):,} input values")
    print(f"Gives: {', '.join(map(_shape, program.output_shapes))}")
    print(f"Work: {len(program.nodes):,} ops, {program.macs:,} multiply-adds")
    if program.build.optimize == "speed":
        print("Integer C is optimized for speed")
    if program.ranges:
        print(f"For integer C: activation ranges, {program.nonzero_macs:,} nonzero multiply-adds")
    return [
        (_name(program, index), _shape(layer.weights.values.shape), layer.weights)
        for index, layer in program.layers.items()
    ]


def _name(program: Program, index: int) -> str:
    layer = program.layers[index]
    side = Grid.of_layer(program, index).tiles_of(layer.weights.values).side
    return f"{index} {type(layer).__name__}" + f", in {side} x {side} tiles" * (side > 1)


def _of_state(state: State) -> list[tuple[str, str, Weights]]:
    dtypes = dict.fromkeys(entry.dtype for entry in state.entries)
    print(f"Holds: {len(state.entries):,} tensors of {', '.join(dtypes)}")
    print("Takes and gives: what the model's own class does, after load_into")
    if GRAPH in state.attachments:
        print("In ONNX Runtime: the output that was checked, from to_onnxruntime or format=onnx")
    widths = Widths.of(state)
    for place, (before, after) in widths.counts.items():
        print(f"Narrowed: {printable(place)} is {after}, of {before}")

    def kept(entry: Entry) -> str:
        masks = widths.masks(entry.names[0])
        whole = [len(masks[n]) if n in masks else size for n, size in enumerate(entry.shape)]
        return _shape(entry.shape) + f", of {_shape(whole)}" * bool(masks)

    return [(" = ".join(w.names), kept(w), weights) for w, _, _, weights in state.layers.values()]


def _shape(shape: Iterable[int]) -> str:
    return " x ".join(map(str, shape)) or "one number"

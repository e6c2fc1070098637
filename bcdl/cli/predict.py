"""`bcdl predict`: a line for each example, with its name and the model's answer."""

import sys
from collections.abc import Iterator, Sequence

import numpy as np

from bcdl.data.inputs import read_inputs
from bcdl.data.usual import suspicion
from bcdl.errors import printable, require
from bcdl.graph import interpreter
from bcdl.graph.interpreter import each_output
from bcdl.graph.program import Program
from bcdl.graph.weights import Array
from bcdl.runs.config.schema import Config
from bcdl.runs.store.sources import open_model
from bcdl.runs.terminal import shortened
from bcdl.tasks import Kind
from bcdl.tasks.task import Task


def main(config: Config) -> None:
    model = open_model(config.file)
    program = model.program
    require(config.input, "Name an image, a WAV, a folder, a .csv or an .npy, as input=PATH.")
    require(
        len(program.input_shapes) == 1,
        "This model takes several inputs. Call bcdl.load(FILE).predict(a, b) in Python.",
    )
    task, warned = _task_of(program, config.task), False
    if model.check and model.check.verdict == "worse":
        _warn(str(model.check))
    batches = read_inputs(shortened(str(config.input)), program.signature, _warn, config.decimal)
    for names, examples in batches:
        batch = examples.astype(np.float32)
        if not warned and (warning := suspicion(batch, program)):
            _warn(warning)
            warned = True
        outputs = interpreter.predict(program, batch)
        first, *others = each_output(outputs)
        for name, answer, *more in zip(names, _answers(task, first), *others, strict=True):
            values = (_value(value) for output in more for value in np.ravel(output))
            print(*map(printable, [name, *answer]), *values, sep="\t")


def _task_of(program: Program, given: Kind | None) -> Task:
    """Unless the outputs are known to score classes, they are printed as they are."""
    stated = program.task and program.task.kind
    require(
        not (stated and given) or given == stated, f"This file's task is {stated}, not {given}."
    )
    kind: Kind = given or ("classification" if program.ends_in_softmax else "regression")
    if len(program.output_shape) > 1:
        return Task("regression")
    squashed = program.ends_in_softmax if kind == "classification" else program.ends_in_sigmoid
    return program.task or Task(kind, probabilities=squashed and kind != "regression")


def _answers(task: Task, outputs: Array) -> Iterator[Sequence[str]]:
    """A class and its probability; each label that applies, with its own; or the values."""
    if task.has_quantities:
        return ([*map(_value, output)] for output in outputs.reshape(len(outputs), -1))
    names, chances = task.named(task.width(outputs.shape[1:])), np.exp(task.log_chances(outputs))
    if task.has_classes:
        return ([names[row.argmax()], f"{row.max():.4f}"] for row in chances)
    return (
        [cell for k in np.flatnonzero(row > 0.5) for cell in (names[k], f"{row[k]:.4f}")]
        for row in chances[..., 1]
    )


def _value(value: float) -> str:
    return f"{value:.6g}" if abs(value) < 1e5 else f"{value:.8g}"


def _warn(message: str) -> None:
    print(f"Warning: {printable(message)}", file=sys.stderr)

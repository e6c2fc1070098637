"""What the header tells its reader about the inputs and outputs."""

from textwrap import wrap

import numpy as np

from bcdl.export.c.literals import quoted
from bcdl.export.footprint import ports
from bcdl.graph.ops import Mask
from bcdl.graph.program import Program
from bcdl.graph.shrink import unused_inputs
from bcdl.tasks.task import Task

_WIDTH = 94  # a line of 100, less the comment's marks


def guide(program: Program, outputs: str) -> list[list[str]]:
    """Paragraphs for comments, each a list of lines. `outputs` names their array."""
    paragraphs = []
    inputs, unused = ports(program)[0], unused_inputs(program)
    if named := list(zip(inputs, program.keywords, strict=False)):
        paragraphs.append([f"{port} is the model's argument {quoted(key)}." for port, key in named])
    if rate := program.signature.rate:
        paragraphs.append([f"Sound: one channel, {rate} samples a second, from -32768 to 32767."])
    if features := program.signature.feature_names:
        window, gone = program.signature.window, unused[0].reshape(len(features), -1)
        listing = [
            f"input[{f'{i * window} + t' if window else i}]: {quoted(name)}"
            + ", pruned away" * bool(gone[i].all())
            for i, name in enumerate(features)
        ]
        listing += [f"t counts {window} readings, from 0 for the oldest."] * bool(window)
        paragraphs.append(['Features, in their own units. "column=value" is 1 or 0.', *listing])
    for name, mask in zip(inputs, unused, strict=True):
        if mask.any():
            count = f"{mask.sum()} of the {mask.size} values of {name}"
            effect = "were pruned away. Any finite value there gives the same outputs:"
            paragraphs.append(wrap(f"{count} {effect}", _WIDTH) + wrap(_runs(mask), _WIDTH))
    if task := program.task:
        place = "class {}" if task.kind == "binary" else "output {}"
        if np.prod(program.output_shape) == len(task.names) and task.kind != "binary":
            place = outputs + "[{}]"
        listing = [f"{place.format(i)}: {quoted(name)}" for i, name in enumerate(task.names)]
        paragraphs.append([*wrap(_reading(task, len(program.output_shape)), _WIDTH), *listing])
    return paragraphs


def _reading(task: Task, axes: int) -> str:
    unit, border = ("probability", 0.5) if task.probabilities else ("logit", 0)
    how = {
        "classification": f"Each output is a class's {unit}. The largest is the answer.",
        "binary": f"The output is the {unit} of class 1, which is the answer above {border}.",
        "multilabel": f"Each output is a label's {unit}. The label applies above {border}.",
        "regression": "Each output is a quantity, in the targets' own units.",
        "embedding": "The outputs are a vector, to be compared by cosine.",
    }[task.kind]
    if axes > 1 and task.kind != "binary":
        how += f" They lie along the {'last' if task.last_axis else 'first'} axis."
    return f"Task: {task.kind}. {how}"


def _runs(mask: Mask) -> str:
    """The positions that are set, as in "0-3, 7"."""
    edges = np.flatnonzero(np.diff(mask.ravel(), prepend=False, append=False)).reshape(-1, 2)
    return ", ".join(f"{a}-{b - 1}" if b - a > 1 else str(a) for a, b in edges)

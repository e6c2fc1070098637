"""Comparing an export with its file, before it is written."""

from collections.abc import Callable, Sequence

import numpy as np

from bcdl.errors import WorseError
from bcdl.graph.interpreter import each_output, predict
from bcdl.graph.program import Program
from bcdl.graph.ranges import entry_lines
from bcdl.graph.weights import Array
from bcdl.tasks.check import compare

Runtime = Callable[[list[Array]], Sequence[Array]]  # a batch of each input to one of each output

_PROBES, _MACS = 16, 1 << 30  # a large model gets fewer inputs


def checked(program: Program, what: str, run: Runtime, allow_worse: bool) -> str:
    """What was measured, in words, of an export that may differ by round-off alone."""
    inputs = _probes(program, int(np.clip(_MACS // (program.macs or 1), 1, _PROBES)))
    with np.errstate(all="ignore"):
        expected = predict(program, *inputs)
    expected = each_output(expected)
    data = f"{len(inputs[0])} random input{'s' * (len(inputs[0]) > 1)}"
    check = compare(program.task, expected, run(inputs), what=what, data=data, exact=True)
    if check.verdict != "worse":
        return f"The {what} gives its file's outputs up to round-off, on {data}."
    if allow_worse:
        return str(check)
    raise WorseError(
        f"{check} Nothing was written. Upgrade that runtime or choose another format; "
        "allow_worse accepts it as it is."
    )


def _probes(program: Program, count: int) -> list[Array]:
    """On the scale of real inputs, as far as the file tells it, so that nothing saturates."""
    random, signature = np.random.default_rng(0), program.signature
    x, *others = (random.standard_normal((count, *shape)) for shape in program.input_shapes)
    places, (gains, offsets) = entry_lines(program)
    if signature.pixels:
        x = np.rint(random.uniform(0, 255, x.shape))
    elif signature.rate:
        x = np.rint(x * 2**12)
    elif (gains != 1).any() or offsets.any():  # undoes the standardisation
        gains = np.where(gains, gains, 1)
        spreads = np.maximum(1, np.abs(offsets) / 100)  # less would drown in the mean's round-off
        flat = x.reshape(count, -1)
        flat[:, places] = (flat[:, places] * spreads - offsets) / gains
    elif signature.usual:
        x = random.uniform(signature.usual.low, signature.usual.high, x.shape)
    return [np.asarray(each, np.float32) for each in (x, *others)]

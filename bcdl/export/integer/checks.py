"""Integer C that follows its file on some examples, or else an error."""

from dataclasses import replace

import numpy as np

from bcdl.data.usual import suspicion
from bcdl.errors import WorseError, require
from bcdl.export.integer import Firmware
from bcdl.export.integer.cells import BYTE
from bcdl.export.integer.lowering import require_one_input
from bcdl.export.integer.plan import Plan
from bcdl.graph.interpreter import each_output, predict
from bcdl.graph.program import Program
from bcdl.graph.ranges import with_ranges
from bcdl.graph.weights import Array
from bcdl.tasks.check import Check, compare
from bcdl.tasks.outputs import FEWEST_ANSWERS

_MOST = 256  # examples that it is checked on


def checked_firmware(
    program: Program, content: bytes, examples: Array, data: str, allow_worse: bool
) -> Firmware:
    """`data` says what the examples are. Ranges that the file holds stay, and so do its 8-bit
    maps, as its budgets were met with those."""
    require_one_input(program)
    program.check_batches([examples.shape])
    require(len(examples), "Integer C cannot be measured on no examples. Give some.")
    odd, stored = suspicion(examples.astype(np.float32), program), bool(program.ranges)
    # Ranges from such examples would pass the check on them, and fail on real inputs.
    require(stored or allow_worse or not odd, f"{odd} If they are right, set allow_worse.")
    require(
        stored or allow_worse or len(examples) >= FEWEST_ANSWERS,
        f"Real inputs would overrun ranges that were measured on {len(examples)}. Give at least "
        f"{FEWEST_ANSWERS} examples, and best some hundreds.",
    )
    ranged = program if stored else with_ranges(program, examples)
    sample = examples[:: -(-len(examples) // _MOST)].astype(np.float32)
    firmware = Firmware(ranged, content)
    firmware.check = _check(firmware.twin, sample, "integer C", data)
    narrow = firmware.twin.kind == BYTE
    if firmware.check.verdict == "worse" and narrow and not stored:
        firmware = Firmware(ranged, content, wide=True)
        firmware.check = _check(firmware.twin, sample, "integer C with 16-bit activations", data)
    if firmware.check.verdict != "worse" or allow_worse:
        return firmware
    remedy = "Use the float C export"
    if narrow and stored:
        remedy += ", or a file without max_flash, max_ram and max_macs, whose maps may take 16 bits"
    cause = odd or "Values of very different sizes share a scale inside the net."
    raise WorseError(f"{firmware.check} {cause} {remedy}. allow_worse accepts this one.", firmware)


def _check(twin: Plan, x: Array, what: str, data: str) -> Check:
    expected, found = each_output(predict(twin.program, x)), each_output(twin.predict(x))
    check = compare(twin.program.task, expected, found, what=what, data=data)
    return check if check.file_error else replace(check, worst=None)

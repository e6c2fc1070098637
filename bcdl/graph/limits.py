"""What a file may ask of its reader. Each limit is far above real models."""

from math import prod

from bcdl.errors import require
from bcdl.graph import ops
from bcdl.graph.program import Node, Program

MAX_FILE_BYTES = 1 << 30
MAX_OPS = 1 << 12
MAX_RANK = 8
MAX_CHANNELS = 1 << 20
MAX_SIDE = 1 << 20
MAX_NAME_BYTES = 1 << 20
MAX_ENTRIES = 1 << 21
MAX_WEIGHTS = 1 << 28
MAX_MAGNITUDE = (1 << 15) - 1
MAX_WORKING_FLOATS = 1 << 27
MAX_MOVED_FLOATS = 1 << 33
MAX_MACS = 1 << 38


def within(what: str, count: int, limit: int) -> int:
    require(count <= limit, f"{what}: {count:,} is past the format's limit of {limit:,}")
    return count


def check(program: Program) -> None:
    """Looks at shapes alone, so it runs before any weight is decoded."""
    within("ops", len(program.nodes), MAX_OPS)
    within("axes", max(len(program.signature.shape), len(program.output_shape)), MAX_RANK)
    for shape in program.shapes:
        require(min(shape) > 0, f"an op makes the empty shape {shape}")
        within("channels", shape[0], MAX_CHANNELS)
        within("height or width", max(shape[1:], default=1), MAX_SIDE)
    last = program.shapes[-1]
    require(prod(last) == prod(program.output_shape), f"shape {last} is not the stated output")
    within("table entries", sum(map(entries, program.nodes, program.shapes[1:])), MAX_ENTRIES)
    within("weights", sum(op.weights.values.size for op in program.layers.values()), MAX_WEIGHTS)
    within("floats of working memory", working_floats(program), MAX_WORKING_FLOATS)
    moved = sum(_moved_floats(program, index) for index in range(len(program.nodes)))
    within("floats moved", moved, MAX_MOVED_FLOATS)
    within("multiply-adds", program.macs, MAX_MACS)


def entries(node: Node, output: ops.Shape) -> int:
    """What a reader handles one at a time: inputs, biases, scales, mask bits and windows."""
    count = 0
    match op := node.op:
        case ops.Dense() | ops.Conv():
            count = output[0]
        case ops.Affine():
            count = len(op.scale)
        case ops.Take() | ops.Spread():
            count = len(op.mask)
        case ops.Pool() | ops.AdaptivePool():
            count = sum(output[1:])
    return len(node.inputs) + count


def working_floats(program: Program) -> int:
    """A bound on the floats that the interpreter holds at once for one example, weights aside."""
    sizes = [prod(shape) for shape in program.shapes]
    peak = live = sizes[0]
    for index, (_, inputs) in enumerate(program.nodes):
        live += sizes[index + 1]
        peak = max(peak, live + _scratch_floats(program, index))
        live -= sum(sizes[value] for value in set(inputs) if program.last_reader[value] == index)
    return peak


def _scratch_floats(program: Program, index: int) -> int:
    """The temporary arrays of one op."""
    op, (value, *_) = program.nodes[index]
    source, output = program.shapes[value], program.shapes[index + 1]
    scratch = 3 * prod(output)
    if isinstance(op, ops.Conv):
        padded = prod(n + sum(pad) for n, pad in zip(source[1:], op.padding, strict=True))
        patches = prod(op.weights.values.shape[2:]) * program.positions(index)
        scratch += source[0] * (padded + patches)
    elif isinstance(op, ops.Pool | ops.AdaptivePool):
        scratch += prod(source) + 2 * source[0] * output[1] * source[2]
    return scratch


def _moved_floats(program: Program, index: int) -> int:
    """Bounds the time of the work that multiply-adds do not count."""
    op, (value, *_) = program.nodes[index]
    source, output = program.shapes[value], program.shapes[index + 1]
    moved = prod(source) + _scratch_floats(program, index)
    if isinstance(op, ops.Pool):
        height, width = map(min, op.kernel, source[1:])
        moved += source[0] * output[1] * (height * source[2] + width * output[2])
    return moved

"""What a file may ask of its reader. Each limit leaves room for torchvision's largest CNNs."""

from math import prod

from bcdl.errors import require
from bcdl.graph.ops.base import Cost
from bcdl.graph.program import Program

MAX_FILE_BYTES = 1 << 37
MAX_OPS = 1 << 12
MAX_RANK = 8
MAX_CHANNELS = 1 << 20
MAX_SIDE = 1 << 20
MAX_NAME_BYTES = 1 << 20
MAX_ENTRIES = 1 << 21
MAX_WEIGHTS = 1 << 30  # of a graph, or of one tensor
MAX_STATE_WEIGHTS = 1 << 37  # of a weights-only file, which is read a tensor at a time
MAX_MAGNITUDE = (1 << 15) - 1
MAX_WORKING_FLOATS = 1 << 28
MAX_MOVED_FLOATS = 1 << 34
MAX_MACS = 1 << 39


def within(what: str, count: int, limit: int) -> int:
    require(count <= limit, f"{what}: {count:,} is past the format's limit of {limit:,}")
    return count


def check(program: Program) -> None:
    """Looks at shapes alone, so it runs before any weight is decoded."""
    within("ops", len(program.nodes), MAX_OPS)
    within("axes", max(map(len, program.input_shapes + program.output_shapes)), MAX_RANK)
    for shape in program.shapes:
        require(min(shape) > 0, f"an op makes the empty shape {shape}")
        within("channels", shape[0], MAX_CHANNELS)
        within("height or width", max(shape[1:], default=1), MAX_SIDE)
    last = program.shapes[-1]
    require(prod(last) == prod(program.output_shape), f"shape {last} is not the stated output")
    costs = _costs(program)
    inputs = sum(len(node.inputs) for node in program.nodes)
    within("table entries", inputs + sum(cost.entries for cost in costs), MAX_ENTRIES)
    within("weights", sum(op.weights.values.size for op in program.layers.values()), MAX_WEIGHTS)
    within("floats of working memory", working_floats(program), MAX_WORKING_FLOATS)
    # This bounds the time of the work that multiply-adds do not count.
    read = sum(prod(program.shapes[node.inputs[0]]) for node in program.nodes if node.inputs)
    within("floats moved", read + sum(c.scratch + c.reads for c in costs), MAX_MOVED_FLOATS)
    within("multiply-adds", program.macs, MAX_MACS)


def working_floats(program: Program) -> int:
    """A bound on the floats that the interpreter holds at once for one example, weights aside."""
    return program.peak_floats([cost.scratch for cost in _costs(program)])


def _costs(program: Program) -> list[Cost]:
    """Of each node, with the three temporary arrays that any may hold."""
    costs = (op.cost(*program.sources(index)) for index, (op, _) in enumerate(program.nodes))
    outputs = zip(costs, program.shapes[1:], strict=True)
    return [cost._replace(scratch=cost.scratch + 3 * prod(shape)) for cost, shape in outputs]

"""What the readers share. The format's runtime runs the file once, and so gives every shape, every
constant, and the result that each op must have."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bcdl.errors import BcdlError, require
from bcdl.graph.weights import Array

Function = Callable[..., Any]  # gives a tensor, or a sequence of them
Wired = tuple[str | Function, Sequence[str], Sequence[str]]  # with what it reads and writes
_TRIALS = [2.0**n for n in range(-4, 8)]  # the sizes of random inputs that look for dropped ReLUs
_ROUND_OFF, _STEPS = 1e-3, 2  # of an op's largest result, and of its grid
_ON_THE_FLY = 0.05  # a runtime rounds the floats that meet quantised weights


class Node(NamedTuple):
    name: str  # of the op, as its format spells it
    inputs: Sequence[str]  # an optional one that is left out is ""
    outputs: Sequence[str]
    options: Mapping[str, Any]


class Value(NamedTuple):
    """A tensor in real numbers, and the grid that it lies on, if any."""

    real: Array
    step: float = 0.0
    low: float = -np.inf
    high: float = np.inf

    @classmethod
    def of(cls, stored: Array, scale: Array, zero: Array, axis: int) -> "Value":
        if len(scale) > 1:
            shape = [-1 if i == axis % stored.ndim else 1 for i in range(stored.ndim)]
            scale, zero = scale.reshape(shape), zero.reshape(shape)
        limits, zero = np.iinfo(stored.dtype), zero.astype(np.float64)
        low, high = ((end - zero) * scale for end in (limits.min, limits.max))
        real = ((stored - zero) * scale).astype(np.float32).reshape(stored.shape)
        return cls(real, float(scale.max()), float(low.min()), float(high.max()))


class Step(NamedTuple):
    function: Function
    inputs: Sequence[str]


@dataclass(frozen=True)
class Call:
    """What a rule is given."""

    node: Node
    values: Mapping[str, Value]
    makers: Mapping[str, Node | None]  # of all that depends on the inputs

    def __getitem__(self, option: str) -> Any:
        return self.node.options.get(option)

    def shape(self, index: int = 0) -> tuple[int, ...]:
        return self.values[self.node.inputs[index]].real.shape

    @property
    def result(self) -> Value:
        return self.values[self.node.outputs[0]]

    def constant(self, index: int) -> Any:
        """None for an input that is left out."""
        key = "".join(self.node.inputs[index : index + 1])
        require(key not in self.makers, f"its argument {index + 1} depends on the model's input")
        return self.values[key].real if key else None


Rule = Callable[[Call], Function | Step]  # a bare function reads the op's first input


class File(ABC):
    """A model in some format."""

    runtime: str
    rules: Mapping[str, Rule]
    inputs: list[str]
    outputs: list[str]
    nodes: list[Node]

    @abstractmethod
    def run(self, random: np.random.Generator) -> dict[str, Value]:
        """Every tensor, for random inputs."""


class ReadModel(nn.Module):
    """`input_shapes` are those of one example."""

    @torch.no_grad()
    def __init__(self, file: File) -> None:
        super().__init__()
        makers = _makers(file)
        nodes = [node for node in file.nodes if node.outputs[0] in makers]
        if lacking := sorted({node.name for node in nodes} - file.rules.keys()):
            raise BcdlError(f"bcdl lacks these of its ops: {', '.join(lacking)}.")
        require(makers.keys() >= {*file.outputs}, "An output does not depend on its input.")
        values = file.run(np.random.default_rng(0))
        self.inputs, self.outputs = file.inputs, file.outputs
        self.input_shapes = [values[key].real.shape[1:] for key in file.inputs]
        self.layers, self.constants = nn.ModuleDict(), dict[str, str]()
        self.steps: list[Wired] = []
        trials = _trials(values, file.inputs)
        for number, node in enumerate(nodes, 1):
            try:
                function, inputs = _checked(file, Call(node, values, makers))
            except (BcdlError, RuntimeError, IndexError) as error:
                raise BcdlError(f"bcdl cannot follow {node.name}, op {number}: {error}.") from error
            for key in inputs:
                if key not in makers and key not in self.constants:
                    self.constants[key] = f"constant_{len(self.constants)}"
                    self.register_buffer(self.constants[key], _tensor(values[key]))
            name = f"{node.name.lower()}_{number}"
            if isinstance(function, nn.Module):
                self.layers[name] = function
            self.steps.append((name if name in self.layers else function, inputs, node.outputs))
            self._run(self.steps[-1], *trials)
            rounds_input = node.name.lower().startswith("quantize") and not makers[inputs[0]]
            for key in (key for key in node.outputs if key in trials[0]):
                if clip := _dropped(values[key], [trial[key] for trial in trials]):
                    self._run((clip, [key], [key]), *trials)
                    self.steps += [(clip, [key], [key])] * (not rounds_input)
        given = [_tensor(values[key]) for key in file.inputs]
        self._require_any_batch(given)
        if not any(value.step for value in values.values()):
            for key, ours in zip(self.outputs, _listed(self(*given)), strict=True):
                miss = (ours - (theirs := _tensor(values[key]))).abs().max()
                near = miss <= _ON_THE_FLY * theirs.abs().max()
                require(near, f"As a whole, it differs from {file.runtime} by {miss:.2g}.")

    def forward(self, *inputs: Tensor) -> Any:
        given = [tuple(x.shape[1:]) for x in inputs]
        require(given == self.input_shapes, f"It takes {self.input_shapes}, not {given}.")
        values = dict(zip(self.inputs, inputs, strict=True))
        for step in self.steps:
            self._run(step, values)
        outputs = tuple(values[key] for key in self.outputs)
        return outputs if len(outputs) > 1 else outputs[0]

    def _run(self, step: Wired, *passes: dict[str, Tensor]) -> None:
        function, sources, targets = step
        apply = self.layers[function] if isinstance(function, str) else function
        for values in passes:
            xs = (
                self.get_buffer(self.constants[key]) if key in self.constants else values[key]
                for key in sources
            )
            values.update(zip(targets, _listed(apply(*xs)), strict=False))

    @torch.no_grad()
    def _require_any_batch(self, inputs: list[Tensor]) -> None:
        """Most files are made for one example, so an op may treat the batch as any other axis."""
        alone = _listed(self(*(x[:1] for x in inputs)))
        try:
            among = _listed(self(*(torch.cat([x[:1], -x[:1], 2 * x[:1]]) for x in inputs)))
        except RuntimeError:
            among = alone
        for one, three in zip(alone, among, strict=True):
            fits = three.shape == (3, *one.shape[1:])
            near = fits and (three[:1] - one).abs().max() <= _ROUND_OFF * one.abs().max()
            require(near, "It mixes the examples of a batch, or their axis is not its first.")


def probe(random: np.random.Generator, shape: Sequence[int], kind: Any) -> Array:
    if np.issubdtype(kind, np.floating):
        return random.standard_normal(shape).astype(kind)
    require(np.dtype(kind).itemsize <= 2, f"It takes {np.dtype(kind)}, and no real values.")
    return random.integers(np.iinfo(kind).min, np.iinfo(kind).max, shape, kind, endpoint=True)


def _trials(values: Mapping[str, Value], inputs: Sequence[str]) -> list[dict[str, Tensor]]:
    random, given = np.random.default_rng(1), {key: values[key] for key in inputs}
    return [
        {
            key: _tensor(Value(size * random.standard_normal(x.real.shape))).clamp(x.low, x.high)
            for key, x in given.items()
        }
        for size in _TRIALS
    ]


def _dropped(grid: Value, results: Sequence[Tensor]) -> Function | None:
    """Quantisers drop a ReLU, a ReLU6 or a clip to ±1, since the grid clips as that did. It is put
    back wherever results would leave such a grid."""
    low, high = min(x.min().item() for x in results), max(x.max().item() for x in results)
    slack = _STEPS * grid.step
    if not grid.low and low < -slack:
        return partial(torch.clamp, min=0, max=grid.high)
    if max(abs(grid.low + 1), abs(grid.high - 1)) < slack < max(-low, high) - 1:
        return partial(torch.clamp, min=-1, max=1)
    return None


def _makers(file: File) -> dict[str, Node | None]:
    makers: dict[str, Node | None] = dict.fromkeys(file.inputs)
    for node in file.nodes:
        # A branch or a loop reads tensors that it does not list.
        reads = makers.keys() & {*node.inputs} or node.name in ("If", "Loop")
        if reads and node.name.lower() != "shape":
            makers |= dict.fromkeys(filter(None, node.outputs), node)
    return makers


@torch.no_grad()
def _checked(file: File, call: Call) -> Step:
    """On the runtime's own inputs to the op, so that rounding errors do not add up."""
    made, node = file.rules[call.node.name](call), call.node
    step = made if isinstance(made, Step) else Step(made, node.inputs[:1])
    results = _listed(step.function(*(_tensor(call.values[key]) for key in step.inputs)))
    read = [key for key in node.outputs[len(results) :] if key]
    require(not any({*read} & {*each.inputs} for each in file.nodes), "it has a further result")
    rounded = any(call.values[key].step for key in node.inputs[1:] if key)
    for key, ours in zip(node.outputs, results, strict=False):
        theirs = call.values[key]
        require(ours.shape == theirs.real.shape, f"its shape differs from {file.runtime}'s")
        miss = np.abs(ours.numpy().clip(theirs.low, theirs.high) - theirs.real).max()
        share = _ON_THE_FLY if rounded and not theirs.step else _ROUND_OFF
        allowed = _STEPS * theirs.step + share * np.abs(theirs.real).max()
        require(miss <= allowed, f"with its options, it differs from {file.runtime} by {miss:.2g}")
    return step


def _tensor(value: Value) -> Tensor:
    return torch.tensor(value.real, dtype=torch.float32)


def _listed(results: Any) -> Sequence[Tensor]:
    return [results] if isinstance(results, Tensor) else results

"""A tensor that depends on the input, while its model is being captured.

Reshapes and permutations are only noted, and become ops when something needs them. So ConvNeXt's
permutes vanish, and its Linear layers are 1 x 1 convolutions that `shrink` sees through.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import TypeVar

from bcdl.graph import ops
from bcdl.graph.ops import Shape, canonical
from bcdl.graph.program import Node

Setting = TypeVar("Setting")


class Tape:
    """The nodes so far, and the shape of each value."""

    def __init__(self, first: Shape) -> None:
        self.nodes: list[Node] = []
        self.shapes = [canonical(first)]
        self._views: dict[Node, int] = {}

    def emit(self, op: ops.Op, *inputs: int) -> int:
        node = Node(op, inputs)
        if node in self._views:
            return self._views[node]
        self.shapes.append(op.shape(*(self.shapes[value] for value in inputs)))
        self.nodes.append(node)
        if isinstance(op, ops.Reshape | ops.Permute):
            self._views[node] = len(self.nodes)
        return len(self.nodes)

    def traced(self, value: int, shape: Shape) -> "Traced":
        return Traced(self, value, shape, tuple(range(len(shape))))


@dataclass(frozen=True)
class Traced:
    """Axes are numbered as in torch, less the batch."""

    tape: Tape
    value: int
    shape: Shape
    order: tuple[int, ...]  # the axes, as the value holds them: its channels first

    @property
    def held(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order)

    def read(self, shape: Shape | None = None) -> int:
        """The value, for an op that takes it in this shape."""
        shape = shape or canonical(self.held)
        if self.tape.shapes[self.value] == shape:
            return self.value
        return self.tape.emit(ops.Reshape(shape), self.value)

    def through(self, op: ops.Op, view: Shape | None = None) -> "Traced":
        """The result of an op that keeps the shape."""
        return replace(self, value=self.tape.emit(op, self.read(view)))

    def sized(self, lengths: Mapping[int, int]) -> "Traced":
        return replace(self, shape=tuple(lengths.get(i, n) for i, n in enumerate(self.shape)))

    def permuted(self, axes: Sequence[int]) -> "Traced":
        shape = tuple(self.shape[axis] for axis in axes)
        return replace(self, shape=shape, order=tuple(map(axes.index, self.order)))

    def arranged(self, order: Iterable[int] | None = None, then: Shape = ()) -> "Traced":
        """The same tensor, held in this order or else in torch's. `then` is its next shape."""
        new = replace(self, order=tuple(range(len(self.shape)) if order is None else order))
        before, after = ([axis for axis in x.order if x.shape[axis] > 1] for x in (self, new))
        if before == after:
            return new
        split, moves = tuple(self.shape[axis] for axis in before), tuple(map(before.index, after))
        op = ops.Permute(split, moves, canonical(then or new.held))
        return replace(new, value=self.tape.emit(op, self.value))

    def leading(self, axes: Iterable[int]) -> tuple["Traced", Shape]:
        """The tensor with these axes first, and a view of it in which they are the channels."""
        first = sorted(axes, key=self.order.index)
        x = self.arranged([*first, *(axis for axis in self.order if axis not in first)])
        return x, canonical((prod(x.held[: len(first)]), *x.held[len(first) :]))

    def reshaped(self, shape: Shape) -> "Traced":
        if shape == self.shape:
            return self
        return self.tape.traced(self.arranged(then=shape).value, shape)

    def around(self, axis: int) -> tuple[Shape, int]:
        """A view as a map in which this axis is the height (0) or the width (1)."""
        held, place = self.held, self.order.index(axis)
        if 0 < place == len(held) - 1:
            return canonical(held), 1
        return (prod(held[:place]), held[place], prod(held[place + 1 :])), 0

    def along(
        self,
        settings: Mapping[int, Setting],
        idle: Callable[[int], Setting],
        make: Callable[[tuple[Setting, Setting]], ops.Op],
    ) -> "Traced":
        """Applies an op on height and width to any axes. `make` gets a setting for each of the
        two, and `idle` gives the one that leaves an axis of some length alone."""
        x = self
        if len(x.order) == 3 and set(settings) == set(x.order[1:]):
            x = x.through(make((settings[x.order[1]], settings[x.order[2]])))
            return x.sized(dict(zip(x.order, x.tape.shapes[x.value], strict=True)))
        for axis, setting in settings.items():
            view, side = x.around(axis)
            pair = (idle(view[1]), setting) if side else (setting, idle(view[2]))
            x = x.through(make(pair), view)
            x = x.sized({axis: x.tape.shapes[x.value][1 + side]})
        return x

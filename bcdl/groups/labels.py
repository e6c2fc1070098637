"""Follows every row and column of a module's tensors through one forward pass.

Each index along each axis of a stored tensor has a label, and each computed tensor has a shadow
that holds the label of each of its numbers. An op that only moves numbers is run on the shadow
too. One that combines numbers *joins* their labels: neither can go without the other. So a head
is what its softmax joins, and nothing here knows an architecture. The rules are hopeful, since
`proof.py` tries what they find.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from bcdl.torch_internals import default_arguments, map_leaves, tensor_leaves

NONE, FIXED = 0, 1  # the label of no stored number, and that of whatever must stay

_MOVES = {"cat", "stack", "repeat", "index", "index_select", "flip", "roll", "constant_pad_nd"}
_MOVES |= {"_unsafe_view", "unsafe_split", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"}
_SPATIAL = ("pool", "upsample", "_pad")


class Shadow(NamedTuple):
    """Its planes broadcast to its tensor. A computed one has a single plane. A stored one, or a
    view of that, has its `name` and a plane for each axis."""

    planes: tuple[Tensor, ...]
    name: str | None = None


class Labels:
    """`watch` gets each ATen call. The first axis of `stored[name]` starts at `first[name, 0]`."""

    def __init__(self, stored: Mapping[str, Tensor]) -> None:
        self.first: dict[tuple[str, int], int] = {}
        self.made, self.read = set[int](), set[int]()  # by the rows and columns of layers
        self.macs = Counter[str | None]()  # by weight, or None if that is computed
        self.used = set[str | None]()  # the stored tensors that reached an op
        self._parents = [NONE, FIXED]  # a forest, with a tree for each set of joined labels
        self._shadows = WeakTensorKeyDictionary()
        for name, tensor in stored.items():
            planes = []
            for axis in (axis for axis, size in enumerate(tensor.shape) if size > 1):
                start = self.first[name, axis] = len(self._parents)
                self._parents += range(start, start + tensor.shape[axis])
                labels = torch.arange(start, len(self._parents), device=tensor.device)
                planes.append(_along(labels.int(), axis, tensor.dim()))
            self._shadows[tensor] = Shadow(tuple(planes), name) if planes else None

    def root(self, label: int) -> int:
        """The lowest of those that it is joined to."""
        parents = self._parents
        while parents[label] != label:
            parents[label] = label = parents[parents[label]]  # assigns from left to right
        return label

    def fix(self, tensors: Iterable[Tensor]) -> None:
        for shadow in filter(None, map(self._shadows.get, tensors)):
            for plane in shadow.planes:
                self._joined(plane, plane.new_full((), FIXED))

    def watch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        inputs, outputs = _floats((args, kwargs)), _floats(result)
        name = op.overloadpacket.__name__
        if not (outputs and any(map(self._shadows.get, inputs))) or name.startswith("new_"):
            return result
        self.used.update(each.name for each in map(self._shadows.get, inputs) if each)
        shadows: Sequence[Shadow | None]
        try:
            if op.is_view or name in _MOVES:
                shadows = self._moved(op, args, kwargs, inputs)
            elif name in ("_to_copy", "clone"):
                shadows = [self._shadows.get(inputs[0])]
            else:
                given = default_arguments(op)
                given |= dict(zip(given, args, strict=False)) | kwargs
                shadows = [Shadow((_compact(self._computed(name, given, inputs, outputs[0])),))]
        except (RuntimeError, TypeError, IndexError):  # no rule fits, as for strides or types
            self.fix(inputs)
            shadows = [None]
        for output, shadow in zip(outputs, shadows, strict=False):
            self._shadows[output] = shadow
        return result

    def _moved(self, op: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> list[Shadow]:
        name, shadows = op.overloadpacket.__name__, list(map(self._shadows.get, inputs))
        if name in ("view", "_unsafe_view"):
            op = torch.reshape  # a plane has other strides than its tensor
        if name == "constant_pad_nd":
            args, kwargs = args[:2], {}

        def moved(number: int) -> list[Tensor]:
            def plane(x: Tensor) -> Tensor:
                if not x.is_floating_point():
                    return x
                planes = (self._shadows.get(x) or Shadow(())).planes[number:]
                return (*planes, x.new_zeros((), dtype=torch.int32))[0].expand(x.shape)

            return list(
                map(_compact, tensor_leaves(op(*map_leaves(Tensor, plane, args), **kwargs)))
            )

        planes = map(moved, range(max(len(each.planes) for each in shadows if each)))
        stored = shadows[0].name if len(shadows) == 1 else None
        return [Shadow(each, stored) for each in zip(*planes, strict=True)]

    def _computed(
        self, name: str, given: dict[str, Any], inputs: list[Tensor], y: Tensor
    ) -> Tensor:
        if name in ("mm", "bmm", "addmm", "baddbmm"):
            *bias, a, b = inputs
            return self._joined(self._product(a, b, y), *map(self._plane, bias))
        if "grouped_mm" in name:  # routed experts: they count, but have no rule
            self.macs[self._name(inputs[1])] += y.numel() * inputs[0].shape[-1]
            raise NotImplementedError(name)
        if name == "convolution":
            return self._convolved(given, y)
        if name == "embedding":
            return self._rows(inputs[0], 1, -1, y)
        x, *others = map(self._plane, inputs)
        rank = inputs[0].dim()
        if "batch_norm" in name or "group_norm" in name:
            if groups := given.get("group"):
                x = self._by_groups(self._channels(inputs[0], 1), groups)
                x = _along(x.repeat_interleave(y.shape[1] // groups), 1, rank)
            return self._joined(x, *(_along(each, 1, rank) for each in others))
        if any(word in name for word in _SPATIAL):
            return self._merged(x, range(2, rank))
        if "normalized_shape" in given:
            x = self._merged(x, range(rank - len(given["normalized_shape"]), rank))
        elif name == "glu":
            return self._joined(*x.expand(inputs[0].shape).chunk(2, given["dim"]))
        elif "dim" in given and not others:  # a softmax, a sum and the like
            axes = [given["dim"]] if isinstance(given["dim"], int) else given["dim"] or range(rank)
            x = self._merged(x, axes)
            return x if rank == y.dim() else x.squeeze(tuple(axes))
        if _broadcasts(inputs, y):
            return self._joined(x, *others)
        raise NotImplementedError(name)

    def _product(self, a: Tensor, b: Tensor, y: Tensor) -> Tensor:
        for x, weight, axis in ((a, b, -1), (b, a, -2)):
            if name := self._name(weight):
                self.macs[name] += y.numel() * a.shape[-1]
                self._reads(self._channels(x, axis), weight, -3 - axis)
                return self._rows(weight, axis, axis, y)
        self.macs[None] += y.numel() * a.shape[-1] * (y.dim() == 2)  # attention's come in batches
        return self._joined(self._merged(self._plane(a), [-1]), self._merged(self._plane(b), [-2]))

    def _convolved(self, given: dict[str, Any], y: Tensor) -> Tensor:
        x, weight, bias, groups = (given[key] for key in ("input", "weight", "bias", "groups"))
        transposed, name = given["transposed"], self._name(weight)
        self.macs[name] += (x if transposed else y).numel() * weight[0].numel()
        if not name or (transposed and groups > 1):
            raise NotImplementedError("These filters have no plain rows.")
        rows, channels = self._rows(weight, int(transposed), 1, y), self._channels(x, 1)
        if groups == 1:
            self._reads(channels, weight, 1 - transposed)
        else:  # a group of filters goes with its inputs
            self._joined(self._by_groups(channels, groups)[:, None], rows.view(groups, -1))
            self._joined(channels, channels.new_full((), FIXED) * (channels == NONE))
        return rows if bias is None else self._joined(rows, _along(self._plane(bias), 1, y.dim()))

    def _reads(self, channels: Tensor, weight: Tensor, axis: int) -> None:
        columns = self._of_axis(weight, axis)
        self.read.update(columns.tolist())
        self._joined(channels.clamp(min=FIXED), columns.clamp(min=FIXED))

    def _rows(self, weight: Tensor, axis: int, place: int, y: Tensor) -> Tensor:
        rows = self._of_axis(weight, axis)
        self.made.update(rows.tolist())
        return _along(rows, place, y.dim())

    def _of_axis(self, weight: Tensor, axis: int) -> Tensor:
        """The labels of a stored tensor's axis, if this view keeps that apart from the others."""
        size, planes = weight.shape[axis], self._shadows[weight].planes
        own = (each.flatten() for each in planes if each.numel() == each.shape[axis] == size > 1)
        return next(own, planes[0].new_zeros(size))

    def _name(self, x: Tensor) -> str | None:
        return (self._shadows.get(x) or Shadow(())).name

    def _plane(self, x: Tensor) -> Tensor:
        """With the tensor's rank. A matrix that is used number by number must stay whole."""
        shadow = self._shadows.get(x)
        if shadow and len(shadow.planes) == 1:
            return shadow.planes[0][(None,) * (x.dim() - shadow.planes[0].dim())]
        self.fix([x])
        return x.new_full([1] * x.dim(), FIXED if shadow else NONE, dtype=torch.int32)

    def _channels(self, x: Tensor, axis: int) -> Tensor:
        others = (each for each in range(x.dim()) if each != axis % x.dim())
        return self._merged(self._plane(x), others).flatten().expand(x.shape[axis])

    def _by_groups(self, channels: Tensor, groups: int) -> Tensor:
        return self._merged(channels.reshape(groups, -1), [1]).flatten()

    def _merged(self, plane: Tensor, axes: Iterable[int]) -> Tensor:
        highest = plane.amax(along, keepdim=True) if (along := tuple(axes)) else plane
        self._joined(plane, highest)
        return highest

    def _joined(self, *planes: Tensor) -> Tensor:
        """Number by number. It gives one of the labels for each."""
        highest, count = reduce(torch.maximum, planes), len(self._parents)
        for plane in planes:
            pairs = (plane.long() * count + highest)[(plane != highest) & (plane != NONE)]
            for pair in pairs.unique().tolist():
                low, high = sorted(map(self.root, divmod(pair, count)))
                self._parents[high] = low
        return highest


def _floats(nested: Any) -> list[Tensor]:
    return [x for x in tensor_leaves(nested) if x.is_floating_point()]


def _along(vector: Tensor, axis: int, rank: int) -> Tensor:
    return vector.reshape([-1 if each == axis % rank else 1 for each in range(rank)])


def _compact(plane: Tensor) -> Tensor:
    """Without the length of each axis along which nothing changes."""
    for axis in (axis for axis, size in enumerate(plane.shape) if size > 1):
        first = plane.narrow(axis, 0, 1)
        if not plane.stride(axis) or (plane == first).all():
            plane = first
    return plane.clone()


def _broadcasts(inputs: list[Tensor], y: Tensor) -> bool:
    """Whether the op looks like one that works number by number."""
    sides = (zip(reversed(x.shape), reversed(y.shape), strict=False) for x in inputs)
    fit = all(ours in (1, theirs) for pairs in sides for ours, theirs in pairs)
    return fit and max(x.dim() for x in inputs) == y.dim()

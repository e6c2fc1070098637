"""A *group* is the rows and columns that can only go together: a head, a unit or a channel. A
*family* is the groups that lie in the same tensors, such as the heads of one attention layer."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from posixpath import commonpath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from bcdl.errors import BcdlError
from bcdl.graph.weights import Array
from bcdl.groups.labels import FIXED, Labels
from bcdl.torch_internals import Dispatch, Intercept, tensor_leaves

Run = Callable[[], Any]  # calls the module on an example


class Axis(NamedTuple):
    tensor: str  # its first name in the state dict
    number: int

    @property
    def owner(self) -> str:
        return self.tensor.rpartition(".")[0]


@dataclass(frozen=True, eq=False)
class Family:
    """`places` has a row for each group, of its indices along that axis. With a group's columns
    zeroed in all `readers`, the rest of it has no effect."""

    places: dict[Axis, Array]
    makers: tuple[Axis, ...]
    readers: tuple[Axis, ...]

    def __len__(self) -> int:
        return len(self.places[self.readers[0]])

    @property
    def width(self) -> int:
        """Of one group: 1 for a unit or a channel, and more for a head."""
        made, read = (
            [self.places[x].shape[1] for x in side] for side in (self.makers, self.readers)
        )
        return min(max(made), *read)

    @property
    def name(self) -> str:
        return f"the inputs of {self.readers[0].owner or self.readers[0].tensor}"

    @property
    def home(self) -> str:
        """The smallest module that holds all of it."""
        return commonpath([axis.owner.replace(".", "/") for axis in self.places]).replace("/", ".")


Removal = Mapping[Family, Iterable[int]]  # the groups that go


class Structure(NamedTuple):
    families: list[Family]
    macs: dict[str | None, int]  # of each weight, and under None of computed ones
    unused: list[str]  # the stored tensors that the run did not reach


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Its floats, each under its first name."""
    named = module.state_dict(keep_vars=True).items()
    first = {id(x): (name, x) for name, x in reversed(named) if isinstance(x, Tensor)}
    return {name: x for name, x in reversed(first.values()) if x.is_floating_point()}


@contextmanager
def _unfused() -> Iterator[None]:
    """Attention and recurrent layers run as plain products."""
    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        for backend in (torch.backends.mkldnn, torch.backends.cudnn):
            stack.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False  # type: ignore[attr-defined]
        yield


@torch.no_grad()
def structure_of(module: nn.Module, run: Run) -> Structure:
    stored = stored_tensors(module)
    labels = Labels(stored)
    # Fused kernels hide their ops. So does torch's fused encoder layer, which any mode turns off.
    plain = Intercept(lambda function, args, kwargs: function(*args, **kwargs))
    try:
        with _unfused(), plain, Dispatch(labels.watch):
            outputs = run()
    except Exception as error:
        raise BcdlError(
            f"The model cannot be watched op by op, to find its units: {error}"
        ) from error
    labels.fix(tensor_leaves(outputs))

    groups: dict[int, dict[Axis, list[int]]] = defaultdict(lambda: defaultdict(list))
    for (name, number), first in labels.first.items():
        for index in range(stored[name].shape[number]):
            groups[labels.root(first + index)][Axis(name, number)].append(index)
    groups.pop(FIXED, None)
    alike = defaultdict(list)
    for group in groups.values():
        alike[tuple((axis, len(indices)) for axis, indices in group.items())].append(group)

    families = []
    for members in alike.values():
        places = {axis: np.array([group[axis] for group in members]) for axis in members[0]}
        makers, readers = (
            tuple(axis for axis, at in places.items() if labels.first[axis] + at[0, 0] in used)
            for used in (labels.made, labels.read)
        )
        if len(members) > 1 and makers and readers:
            families.append(Family(places, makers, readers))
    return Structure(families, dict(labels.macs), [x for x in stored if x not in labels.used])

"""A module and its weight tensors. The stages see no more, so they serve both kinds of file."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from bcdl.capture.calls import Inputs, outputs_for
from bcdl.capture.paged import Paged
from bcdl.codec import file
from bcdl.codec.grids import Grid
from bcdl.data.examples import Source
from bcdl.errors import BcdlError
from bcdl.graph.ops import Origin
from bcdl.graph.weights import Array, Weights
from bcdl.scratch import Scratch
from bcdl.tasks.task import Task
from bcdl.torch_internals import set_tensor

Key = int | str


class Slot(NamedTuple):
    """Where a module holds one weight and its bias, as (submodule, attribute)."""

    weight: list[tuple[nn.Module, str]]  # several places if it is tied
    bias: list[tuple[nn.Module, str]]
    transposed: bool = False  # the module has its inputs on the first axis
    linear: bool = True  # its first owner takes one tensor, and applies this weight and bias to it
    scales: Tensor | None = None  # of the columns, where each has a step of its own


class Runner:
    """A network's own copy of its module, in evaluation mode. Its weights can be swapped for any
    tensors, and gradients flow back to those."""

    def __init__(
        self, module: nn.Module, slots: dict[Key, Slot], scratch: Scratch | None = None
    ) -> None:
        self.module, self.slots = module, slots
        self.scratch = scratch  # if its weights are paged, for all else that grows with them

    def __call__(self, inputs: Inputs) -> list[Tensor]:
        return outputs_for(self.module, inputs)

    def place(self, key: Key, weight: Tensor, bias: Tensor) -> None:
        """`weight` has a row for each output, as in `Weights`."""
        slot = self.slots[key]
        weight = weight.transpose(0, 1) if slot.transposed else weight
        for places, tensor in ((slot.weight, weight), (slot.bias, bias)):
            for owner, name in places:
                set_tensor(owner, name, tensor)

    def load(self, key: Key, weights: Weights) -> None:
        """Unlike `place`, it changes the tensors themselves, and so a call that is under way."""
        slot = self.slots[key]

        def fetch() -> Tensor:
            return torch.from_numpy(weights.real).transpose(0, int(slot.transposed))

        weight = getattr(*slot.weight[0])
        weight.refill(fetch) if isinstance(weight, Paged) else weight.detach().copy_(fetch())
        if slot.bias:
            getattr(*slot.bias[0]).detach().copy_(torch.from_numpy(weights.bias))


class Network(ABC):
    """It never changes: `with_weights` and `shrunk` return another."""

    @property
    @abstractmethod
    def stored(self) -> file.Model:
        """What its file holds, once the weights are quantised."""

    @property
    @abstractmethod
    def weights(self) -> Mapping[Key, Weights]:
        """Each has a row for each output. The bias is empty where the tensor has none."""

    @abstractmethod
    def with_weights(self, weights: Mapping[Key, Weights]) -> Self: ...

    @abstractmethod
    def with_stored(self, stored: file.Model) -> Self:
        """The same kind of network, around what a file of it holds."""

    @abstractmethod
    def runner(self, device: torch.device) -> Runner: ...

    def lean_runner(self, device: torch.device) -> Runner:
        """For passes that train nothing. A large model's weights are paged."""
        return self.runner(device)

    def stowed(self, weights: Weights) -> Weights:
        """These rounded weights, whose values wait on disk if the network is large."""
        return weights

    @abstractmethod
    def origin(self, key: Key) -> Origin:
        """The module that a weight came from, and which of its rows and columns remain."""

    @abstractmethod
    def shrunk(self) -> Self:
        """The same function, without the units that zeros cut off. Keys may change."""

    @abstractmethod
    def renumbered(self) -> Self:
        """Each weight becomes its own origin, named by its key."""

    @property
    @abstractmethod
    def is_constant(self) -> bool:
        """Whether the output is known to have stopped depending on the input."""

    @property
    @abstractmethod
    def heads(self) -> set[Key]:
        """The weights whose rows are the model's outputs."""

    @property
    @abstractmethod
    def firsts(self) -> set[Key]:
        """The weights whose columns may be the model's inputs."""

    @abstractmethod
    def with_column_steps(self, scales: Mapping[Key, Array]) -> Self:
        """The same function, with these layers' columns divided by powers of two."""

    @property
    def is_quantised(self) -> bool:
        return all(weights.is_quantised for weights in self.weights.values())

    @property
    def lookups(self) -> set[Key]:
        """The embedding tables, of which an example uses only a few rows."""
        return set()

    def view(self, examples: Source) -> Source:
        """The examples as its runners take them."""
        return examples

    def taking(self, inputs: Inputs, examples: Source) -> Inputs:
        """The same for the inputs of one of their batches."""
        return inputs

    @property
    def ends_in_sigmoid(self) -> bool:
        """Whether that is known."""
        return False

    def grid(self, key: Key) -> Grid:
        """Where its file takes the weights of a row to lie."""
        return Grid.of_tensor(self.weights[key].shape)

    def positions(self, key: Key) -> int:
        """How often an example uses each of these weights, where that is known."""
        return 1

    @property
    def macs(self) -> int:
        return sum(w.size * self.positions(key) for key, w in self.weights.items())

    @property
    def task(self) -> Task | None:
        return self.stored.task

    def with_task(self, task: Task | None) -> Self:
        return self.with_stored(replace(self.stored, task=task))

    def require_alive(self, cause: str, remedy: str) -> None:
        if self.is_constant:
            empty = [self.origin(key).name for key, w in self.weights.items() if not w.values.any()]
            what = (
                f"empties layer {', '.join(empty)}" if empty else "cuts every path through the net"
            )
            raise BcdlError(f"{cause} {what}. {remedy}.")

    def encode(self) -> file.Encoded:
        return file.encode(self.stored)

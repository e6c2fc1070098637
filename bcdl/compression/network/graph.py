"""A captured graph as a network. Its file runs by itself."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from bcdl.capture.calls import Inputs
from bcdl.capture.module import ProgramModule
from bcdl.codec import file
from bcdl.codec.grids import Grid
from bcdl.compression.network.base import Key, Network, Runner, Slot
from bcdl.data.examples import Source
from bcdl.graph.ops import Affine, Layer, Origin
from bcdl.graph.program import Node, Program
from bcdl.graph.shrink import is_constant, shrink
from bcdl.graph.weights import Array, Weights, along_channels


@dataclass(frozen=True, eq=False)
class GraphNetwork(Network):
    """A captured program. It takes inputs as they are stored, and its keys are node numbers."""

    program: Program

    @property
    def stored(self) -> Program:
        return self.program

    @cached_property
    def weights(self) -> dict[Key, Weights]:
        return {index: layer.weights for index, layer in self.program.layers.items()}

    def with_weights(self, weights: Mapping[Key, Weights]) -> "GraphNetwork":
        return GraphNetwork(self.program.with_weights({int(key): w for key, w in weights.items()}))

    def with_stored(self, stored: file.Model) -> "GraphNetwork":
        assert isinstance(stored, Program)
        return GraphNetwork(stored)

    def runner(self, device: torch.device) -> Runner:
        module = ProgramModule(self.program).to(device).eval().requires_grad_(False)
        layers = ((index, module.nodes[index]) for index in self.program.layers)
        return Runner(module, {i: Slot([(m, "weight")], [(m, "bias")]) for i, m in layers})

    def origin(self, key: Key) -> Origin:
        origin = self.program.layers[int(key)].origin
        assert origin, "only a program read from a file has layers without an origin"
        return origin

    def shrunk(self) -> "GraphNetwork":
        return GraphNetwork(shrink(self.program))

    def renumbered(self) -> "GraphNetwork":
        nodes = list(self.program.nodes)
        for index, layer in self.program.layers.items():
            origin = Origin(str(index), *map(np.arange, layer.weights.values.shape[:2]))
            nodes[index] = nodes[index]._replace(op=replace(layer, origin=origin))
        return GraphNetwork(replace(self.program, nodes=tuple(nodes)))

    @cached_property
    def is_constant(self) -> bool:
        return is_constant(self.program)

    @property
    def heads(self) -> set[Key]:
        layers, feeds_a_layer = self.program.layers, set[int]()
        for index, node in reversed(list(enumerate(self.program.nodes))):
            if index in layers or index + 1 in feeds_a_layer:
                feeds_a_layer.update(node.inputs)
        return {index for index in layers if index + 1 not in feeds_a_layer}

    @property
    def firsts(self) -> set[Key]:
        layers, raw = self.program.layers, {0}
        for index, (_, inputs) in enumerate(self.program.nodes):
            if index not in layers and (not inputs or raw & {*inputs}):
                raw.add(index + 1)
        ungrouped = (i for i, w in self.weights.items() if w.values.shape[1] == self._channels(i))
        return {index for index in ungrouped if self.program.nodes[int(index)].inputs[0] in raw}

    def _channels(self, key: Key) -> int:
        return self.program.sources(int(key))[0][0]

    def with_column_steps(self, scales: Mapping[Key, Array]) -> "GraphNetwork":
        """An op before the layer scales its inputs, so that every export can run it."""
        nodes: list[Node] = []
        values = [0]  # the new number of each
        for index, (op, inputs) in enumerate(self.program.nodes):
            inputs = tuple(values[value] for value in inputs)
            if isinstance(op, Layer) and (scale := scales.get(index)) is not None:
                nodes.append(Node(Affine(scale, np.zeros_like(scale)), inputs))
                smaller = op.weights.values / along_channels(scale, op.weights.values.ndim - 1)
                op, inputs = replace(op, weights=replace(op.weights, values=smaller)), (len(nodes),)
            nodes.append(Node(op, inputs))
            values.append(len(nodes))
        return GraphNetwork(replace(self.program, nodes=tuple(nodes)))

    def view(self, examples: Source) -> Source:
        return examples.as_stored()

    def taking(self, inputs: Inputs, examples: Source) -> Inputs:
        return examples.stored(inputs)

    @property
    def ends_in_sigmoid(self) -> bool:
        return self.program.ends_in_sigmoid

    def grid(self, key: Key) -> Grid:
        return Grid.of_layer(self.program, int(key))

    def positions(self, key: Key) -> int:
        return self.program.positions(int(key))

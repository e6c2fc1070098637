"""What a weights-only file says of the rows and columns that were removed from its model."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import starmap, zip_longest
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, PositiveInt, StringConstraints, ValidationError

from bcdl.codec.state import DTYPES, Rounded, State
from bcdl.errors import FormatError
from bcdl.graph.weights import Array, Weights

_FILE = "widths.json"

Bits = Annotated[str, StringConstraints(pattern="^[01]*$")]


class Widths(BaseModel, frozen=True):
    """`kept` goes by a tensor's first name. Each of its first axes has a 1 for each index that
    stays, or is empty if all do. `counts` are attributes of modules, such as a number of heads,
    before and after. Which of those matter depends on the `versions` of the modules' libraries."""

    kept: dict[str, list[Bits]] = {}
    counts: dict[str, tuple[PositiveInt, PositiveInt]] = {}
    versions: dict[str, str] = {}

    @classmethod
    def of(cls, state: State) -> Self:
        try:
            widths = cls.model_validate_json(state.attachments.get(_FILE, b"{}"))
        except ValidationError as error:
            raise FormatError(f"Its {_FILE} is damaged. Copy it again from its source.") from error
        shapes = {entry.names[0]: dict(enumerate(entry.shape)) for entry in state.entries}
        for name in widths.kept:
            if any(shapes.get(name, {}).get(n) != m.sum() for n, m in widths.masks(name).items()):
                raise FormatError(f"Its {_FILE} does not fit its tensor {name!r}.")
        return widths

    def masks(self, name: str) -> dict[int, Array]:
        """By axis."""
        axes = enumerate(self.kept.get(name, ()))
        return {n: np.frombuffer(bits.encode(), np.uint8) == ord("1") for n, bits in axes if bits}

    def of_weights(self, layer: Rounded) -> dict[int, Array]:
        """The masks, with a row for each output."""
        masks = self.masks(layer.weight.names[0]).items()
        return {1 - n if layer.transposed else n: mask for n, mask in masks}

    def narrow(self, state: State) -> State:
        """Of a state that has the shapes before this removal."""
        return self.after(Widths.of(state)).attached_to(self.resized(state, np.compress))

    def attached_to(self, state: State) -> State:
        told = {_FILE: self.model_dump_json(exclude_defaults=True).encode()} if self.kept else {}
        return replace(state, attachments={**state.attachments, **told})

    def after(self, earlier: "Widths") -> "Widths":
        """Both removals as one."""

        def both(first: str | None, second: str | None) -> str:
            if not (first and second):
                return first or second or ""
            bits = iter(second)
            return "".join(next(bits) if bit == "1" else bit for bit in first)

        kept, counts = dict(earlier.kept), dict(earlier.counts)
        for name, axes in self.kept.items():
            kept[name] = list(starmap(both, zip_longest(kept.get(name, ()), axes)))
        for place, (old, new) in self.counts.items():
            counts[place] = counts.get(place, (old,))[0], new
        return Widths(kept=kept, counts=counts, versions=earlier.versions | self.versions)

    def resized(self, state: State, change: Callable[[Array, Array, int], Array]) -> State:
        """`change` gets a mask, an array and the axis."""

        def changed(array: Array, masks: Mapping[int, Array]) -> Array:
            for axis, mask in masks.items():
                array = change(mask, array, axis)
            return array

        exact, layers = {}, {}
        for entry, content in state.exact.items():
            numbers = np.frombuffer(content, f"V{DTYPES[entry.dtype]}").reshape(entry.shape)
            numbers = changed(numbers, self.masks(entry.names[0]))
            exact[entry._replace(shape=numbers.shape)] = numbers.tobytes()
        for name, layer in state.layers.items():
            (weight, bias, transposed, old), masks = layer, self.of_weights(layer)
            by_line = {
                n: masks[n] for n, size in enumerate(old.step.shape) if n in masks and size > 1
            }
            values = changed(old.values, masks)
            shifts = changed(old.bias, self.masks(bias.names[0]) if bias else {})
            layers[name] = Rounded(
                weight._replace(shape=values.swapaxes(0, int(transposed)).shape),
                bias and bias._replace(shape=shifts.shape),
                transposed,
                Weights(values, changed(old.step, by_line), shifts, old.bias_step),
            )
        return replace(state, layers=layers, exact=exact)


def at_full_width(state: State) -> State:
    """With zeros for removed rows and columns, it fits the stock model, and does the same."""
    others = {name: content for name, content in state.attachments.items() if name != _FILE}
    return replace(Widths.of(state).resized(state, _spread), attachments=others)


def _spread(mask: Array, array: Array, axis: int) -> Array:
    whole = np.zeros((*array.shape[:axis], len(mask), *array.shape[axis + 1 :]), array.dtype)
    whole.swapaxes(0, axis)[mask] = array.swapaxes(0, axis)
    return whole

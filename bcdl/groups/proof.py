"""Proves removals by running them: the narrowed module must give what the masked one does.

A module may also hold its widths as numbers, such as `n_heads` or `split_size`. Which of those have
to shrink is found by trying.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations

import numpy as np
import torch
from torch import Tensor, nn

from bcdl.codec.widths import Widths
from bcdl.errors import require
from bcdl.groups.families import Axis, Family, Removal, Run, stored_tensors
from bcdl.groups.narrowing import is_count, narrow, version_of
from bcdl.progress import progress

_HEADS = re.compile(r"(^|_)(n|num)_?\w*heads?$|^heads$")  # another path of the code may read these
_MOST_OTHER_COUNTS = 2
_ROUND_OFF = 1e-4  # of an output's norm


class Proof:
    """`run` gives the module's output tensors. The module is as it was after each call."""

    @torch.no_grad()
    def __init__(self, module: nn.Module, families: Sequence[Family], run: Run) -> None:
        self.module, self.run = module, run
        self.counts: dict[Family, dict[str, int]] = {}  # of each family that can be narrowed
        trials = {family: [0] for family in families}  # the first, so that all others move
        with masked(module, trials):
            expected, worked = run(), set[str]()
            for family in progress(families, "Trying removals", unit="layer"):
                for guess in self._guesses(family, worked):
                    self.counts[family] = guess
                    if self._gives(expected, {family: trials[family]}):
                        worked |= {place.rpartition(".")[2] for place in guess}
                        break
                else:
                    del self.counts[family]

    @torch.no_grad()
    def widths(self, removal: Removal) -> Widths:
        with masked(self.module, removal):
            require(
                self._gives(self.run(), removal),
                "With several layers narrowed at once, the model no longer gives what it does with "
                "those units zeroed. Let its forward take each width from its tensors' shapes.",
            )
        return self._widths(removal)

    def _guesses(self, family: Family, worked: set[str]) -> Iterator[dict[str, int]]:
        """The fewest first. Each is a multiple of the number of groups."""
        owners, counts = {axis.owner for axis in family.places}, {}
        for path, part in self.module.get_submodule(family.home).named_modules(prefix=family.home):
            if path == family.home or any(owner.startswith(f"{path}.") for owner in owners):
                for name, value in vars(part).items():
                    if is_count(value) and value > 0 and not value % len(family):
                        counts[path, name] = value
        names = sorted({name for _, name in counts}, key=lambda name: (name not in worked, name))
        heads = {name for name in names if _HEADS.search(name) and family.width > 1}
        for size in range(_MOST_OTHER_COUNTS + 1):
            for others in combinations([name for name in names if name not in heads], size):
                chosen = heads.union(others)
                yield {f"{path}.{name}": n for (path, name), n in counts.items() if name in chosen}

    def _gives(self, expected: list[Tensor], removal: Removal) -> bool:
        with narrow(self.module, self._widths(removal)):
            try:
                outputs = self.run()
            except Exception:  # whatever the model says of shapes that it did not expect
                return False
        return len(outputs) == len(expected) and all(map(is_same, outputs, expected))

    def _widths(self, removal: Removal) -> Widths:
        stored, masks = stored_tensors(self.module), dict[Axis, np.ndarray]()
        counts, versions = {}, dict[str, str]()
        for family, gone in ((family, list(gone)) for family, gone in removal.items()):
            for axis, places in family.places.items() if gone else ():
                length = stored[axis.tensor].shape[axis.number]
                masks.setdefault(axis, np.ones(length, int))[places[gone]] = 0
            for place, count in self.counts[family].items() if gone else ():
                counts[place] = count, count - count // len(family) * len(gone)
            if gone and family.width > 1:
                versions |= version_of(self.module.get_submodule(family.readers[0].owner))
                versions |= version_of(self.module.get_submodule(family.home))
        kept: dict[str, list[str]] = {}
        for (name, number), mask in sorted(masks.items()):
            bits = kept.setdefault(name, [])
            bits += [*[""] * (number - len(bits)), "".join(map(str, mask))]
        return Widths(kept=kept, counts=counts, versions=versions)


@contextmanager
def masked(module: nn.Module, removal: Removal) -> Iterator[None]:
    """Inside, no layer reads these groups."""
    stored, aside = stored_tensors(module), []
    for family, gone in removal.items():
        for axis in family.readers:
            lines = stored[axis.tensor].detach().movedim(axis.number, 0)
            at = family.places[axis][list(gone)].ravel().tolist()
            aside.append((lines, at, lines[at]))
            lines[at] = 0
    try:
        yield
    finally:
        for lines, at, values in reversed(aside):
            lines[at] = values


def is_same(ours: Tensor, theirs: Tensor) -> bool:
    """A masked logit is infinite, or the lowest float."""
    if ours.shape != theirs.shape:
        return False
    ours, theirs = ours.cpu(), theirs.cpu()  # not every device has float64
    miss = (ours - theirs).where(ours != theirs, 0).double().norm()
    return bool(miss <= _ROUND_OFF * theirs.where(theirs.abs() < 1e30, 0).double().norm())

"""How many groups each family loses, so that a budget of multiply-adds costs the least loss."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from bcdl.graph.weights import Array
from bcdl.groups.families import Axis, Family

_LANES = 16  # floats in the widest vector; a narrow layer goes in halves instead

Gone = Mapping[Family, int]


class Work:
    """The multiply-adds of a module, as its families lose groups."""

    def __init__(
        self,
        macs: Mapping[str | None, int],
        shapes: Mapping[str, Sequence[int]],
        families: Sequence[Family],
    ) -> None:
        self.macs, self.shapes, self.families, self.lanes = macs, shapes, families, _LANES
        # By weight and axis, the share that one group of each family takes.
        self._shares: dict[str | None, dict[Axis, dict[Family, float]]] = defaultdict(dict)
        for family in families:
            for axis, places in family.places.items():
                share = places.shape[1] / shapes[axis.tensor][axis.number]
                self._shares[axis.tensor].setdefault(axis, {})[family] = share

    def left(self, gone: Gone, names: Sequence[str | None] | None = None) -> float:
        def kept(shares: Mapping[Family, float]) -> float:
            return 1 - sum(share * gone.get(family, 0) for family, share in shares.items())

        return sum(
            self.macs.get(name, 0) * prod(map(kept, self._shares[name].values()))
            for name in names or self.macs
        )

    def saving(self, gone: Gone, family: Family) -> float:
        """Of one more group."""
        names = [*{axis.tensor: None for axis in family.places}]
        return self.left(gone, names) - self.left({**gone, family: gone[family] + 1}, names)

    def uses(self, family: Family) -> float:
        """The multiply-adds of each of its weights, on average."""
        names = {axis.tensor for axis in (*family.makers, *family.readers)}
        return sum(self.macs[name] for name in names) / sum(prod(self.shapes[x]) for x in names)

    @property
    def least(self) -> float:
        return self.left({family: cuts(family, self.lanes)[-1] for family in self.families})


def cuts(family: Family, lanes: int = _LANES) -> Array:
    """The numbers of groups that may go: those that leave a width which kernels run well."""
    count, width = len(family), family.width
    lanes = min(lanes, 2 ** max(0, (count * width).bit_length() - 2))
    kept = np.arange(1, count)
    return np.union1d(0, count - kept[kept * width % lanes == 0])


def allocate(work: Work, losses: Mapping[Family, Array], most: float) -> Gone:
    """Always takes the cut with the least loss for what it saves, across all layers. It looks
    ahead, as a later group may be cheaper, and a saving past the budget does not count."""
    gone, allowed = dict.fromkeys(losses, 0), {each: cuts(each, work.lanes) for each in losses}
    while (excess := work.left(gone) - most) > 0:
        offers = []
        for family, loss in losses.items():
            now = gone[family]
            if len(further := allowed[family][allowed[family] > now]):
                saved = ((further - now) * work.saving(gone, family)).clip(1e-9, excess)
                prices = (loss[further] - loss[now]) / saved
                offers.append((prices.min(), family, int(further[prices.argmin()])))
        _, family, gone[family] = min(offers, key=lambda offer: offer[0])
    while True:  # a large last cut may leave room to undo earlier ones
        before = {key: int(allowed[key][allowed[key] < n][-1]) for key, n in gone.items() if n}
        if not (room := [key for key, n in before.items() if work.left({**gone, key: n}) <= most]):
            return gone
        family = max(room, key=lambda key: losses[key][gone[key]] - losses[key][before[key]])
        gone[family] = before[family]

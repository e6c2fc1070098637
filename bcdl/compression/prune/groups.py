"""Removing whole heads, units and channels: those that a posterior has emptied, and as many more
as `max_compute` asks for."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import ceil

import numpy as np
import torch

from bcdl.capture.calls import tensors_in
from bcdl.compression.evaluate.speed import watched
from bcdl.compression.job import Job
from bcdl.compression.network.base import Key, Network
from bcdl.compression.network.module import ModuleNetwork
from bcdl.compression.prune.allocation import Work, allocate
from bcdl.compression.prune.surgery import Surgery
from bcdl.errors import BcdlError, require
from bcdl.graph.build import Build
from bcdl.groups.families import Axis, Family, Removal, stored_tensors
from bcdl.groups.proof import Proof, is_same
from bcdl.progress import progress

_NAMED = 4  # of the families that are left
_PAIR = 2  # lanes for integer C, which has no more, and for a budget that whole vectors miss


def remove_groups(job: Job, network: Network) -> Network:
    """The result has narrower shapes, and later stages follow it in place of the model."""
    assert job.settings.max_compute
    groups = _Groups(job)
    return job.follow(groups.narrowed(*groups.within(job.settings.max_compute, network)))


def remove_dead_groups(job: Job, network: Network) -> Network:
    with suppress(BcdlError):  # what cannot be proved stays, as zeros that do the same
        groups = _Groups(job)
        if any((dead := groups.dead(network)).values()):
            return job.follow(groups.narrowed(groups.masked(network, dead), dead))
    return network


class _Groups:
    """Those of the job's model that can be removed."""

    def __init__(self, job: Job) -> None:
        self.job, self.device = job, next(tensors_in(job.example)).device
        runner = self.runner = job.dense.runner(self.device)
        self.example, (families, macs, unused) = watched(runner.module, job.example)
        run, stored = partial(runner, self.example), stored_tensors(runner.module)

        names = {id(tensor): name for name, tensor in stored.items()}
        self.axes: dict[Axis, tuple[Key, int]] = {}
        for key, slot in runner.slots.items():
            name = names[id(getattr(*slot.weight[0]))]
            self.axes |= {Axis(name, n): (key, n ^ slot.transposed) for n in (0, 1)}
        idle = [self.axes[Axis(name, 0)][0] for name in unused if Axis(name, 0) in self.axes]
        unseen = _read_widths(job.dense.weights[key].shape for key in idle)
        known = [
            each
            for each in families
            if _are_plain(each, self.axes) and (each.width > 1 or len(each) not in unseen)
        ]
        self.proof = None
        if isinstance(job.dense, ModuleNetwork):
            self.proof = Proof(runner.module, known, run)
            self.families = [each for each in known if each in self.proof.counts]
        else:  # a graph's ops know how to lose channels
            self.families = list(filter(self._shrinks, known))
        self.left = [each.name for each in families if each not in self.families]
        self.work = Work(macs, {name: x.shape for name, x in stored.items()}, self.families)

    def within(self, share: float, network: Network) -> tuple[Network, Removal]:
        """The network, masked and refitted, and the groups that it does without."""
        whole = self.work.left({})
        if self.job.settings.build != Build() or self.work.least > share * whole:
            self.work.lanes = _PAIR
        least = self.work.least
        left = f"Nothing can be removed from {_listed(self.left)}." * bool(self.left)
        require(
            least <= share * whole,
            f"No model fits in max_compute={share}. The nearest is "
            f"{ceil(1000 * least / max(whole, 1)) / 1000}, with every layer as narrow as it can "
            f"be. {left}".strip(),
        )
        if left:
            self.job.notes.append(f"{left} The other layers gave up more in their place.")
        network = self.masked(network, self.dead(network))
        surgery = Surgery(self.job, self.runner, self.axes)
        families = progress(self.families, "Scoring", unit="layer")
        ranks = {family: surgery.ranked(network, family) for family in families}
        losses = {family: loss for family, (_, loss) in ranks.items()}
        if self.job.tunes and self.proof is None:
            # A graph's training wins back more where few weights did much work, as early ones do.
            losses = {key: loss / self.work.uses(key) for key, loss in losses.items()}
        gone = allocate(self.work, losses, share * whole)
        removal = {family: ranks[family][0][:count] for family, count in gone.items()}
        return self.masked(surgery.refitted(self.masked(network, removal)), removal), removal

    @torch.no_grad()
    def dead(self, network: Network) -> dict[Family, list[int]]:
        """Those that no layer reads, or that no layer makes and whose constant has no effect."""
        unread, unmade = (
            {each: self._empty(network, each, getattr(each, side)) for each in self.families}
            for side in ("readers", "makers")
        )
        outputs = None
        for family in (each for each in self.families if unmade[each] - unread[each]):
            outputs = outputs or network.runner(self.device)(self.example)
            without = self.masked(network, {family: unmade[family]}).runner(self.device)
            if all(map(is_same, without(self.example), outputs)):
                unread[family] |= unmade[family]
        return {family: sorted(gone)[: len(family) - 1] for family, gone in unread.items()}

    def masked(self, network: Network, removal: Removal) -> Network:
        weights = {}
        for family, gone in ((family, list(gone)) for family, gone in removal.items() if gone):
            for axis in family.readers:
                key, number = self.axes[axis]
                if key not in weights:
                    old = network.weights[key]
                    weights[key] = replace(old, values=old.values.copy())
                weights[key].values.swapaxes(0, number)[family.places[axis][gone]] = 0
        return network.with_weights(weights)

    def narrowed(self, masked: Network, removal: Removal) -> Network:
        if self.proof is None:
            return masked.shrunk()
        assert isinstance(masked, ModuleNetwork)
        return masked.narrowed(self.proof.widths(removal))

    def _empty(self, network: Network, family: Family, axes: Iterable[Axis]) -> set[int]:
        used = np.zeros(len(family), bool)
        for axis in axes:
            if axis not in self.axes:
                return set()
            key, number = self.axes[axis]
            lines = network.weights[key].values.swapaxes(0, number)[family.places[axis]]
            used |= lines.reshape(len(family), -1).any(1)
        return set(np.flatnonzero(~used).tolist())

    def _shrinks(self, family: Family) -> bool:
        gone: Mapping[Family, list[int]] = {family: [0]}
        small = self.masked(self.job.dense.renumbered(), gone).shrunk()
        rows = {origin.name: origin.rows for origin in map(small.origin, small.weights)}
        return not any(
            family.places[axis][0, 0] in rows.get(str(self.axes[axis][0]), ())
            for axis in family.makers
        )


def _are_plain(family: Family, weights: Mapping[Axis, object]) -> bool:
    """Whether it lies along rows and columns, and its readers are weights that get rounded."""
    tensors = {axis.tensor for axis in weights}
    others = (axis for axis in family.places if axis not in weights)
    return all(axis.tensor not in tensors and axis not in family.readers for axis in others)


def _read_widths(shapes: Iterable[tuple[int, ...]]) -> set[int]:
    """What layers that did not run, such as a head for training, may read of those that did."""
    read, made = set[int](), set[int]()
    for outputs, inputs, *_ in shapes:
        read |= {inputs} - made
        made.add(outputs)
    return read


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)

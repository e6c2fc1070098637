"""The limits on a file and on its integer C, and how much of each a network takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from bcdl.capture.calls import as_array, tensors_in
from bcdl.compression.network.base import Network
from bcdl.compression.network.graph import GraphNetwork
from bcdl.compression.settings import Settings
from bcdl.data.examples import Source
from bcdl.errors import require
from bcdl.export.integer import Firmware
from bcdl.export.integer.lowering import require_one_input
from bcdl.graph.ranges import SAMPLE, with_ranges
from bcdl.graph.weights import Array

_UNITS = {
    "max_bytes": "bytes",
    "max_flash": "bytes of flash",
    "max_ram": "bytes of RAM",
    "max_macs": "multiply-adds",
}
_LINKED = {"max_flash", "max_ram"}
_MEASURED_MACS = 1 << 37  # a large net's ranges are measured on fewer examples
_RANGE_BYTES = 3  # that a value's range may take in a file
_ROUGH_SAMPLE = 32  # ranges move sizes by a few bytes only, so steering needs no more examples


@dataclass(frozen=True, eq=False)
class Limits:
    """`most` holds those that were given, by their keys. With `examples`, files get the ranges
    of their activations, which integer C needs."""

    most: Mapping[str, int] = field(default_factory=dict)
    examples: Array | None = None

    @classmethod
    def of(cls, settings: Settings, network: Network, train: Source | None) -> "Limits":
        most = settings.limits
        if _LINKED & most.keys():
            require(
                train is not None,
                "max_flash and max_ram are budgets for integer C, whose activations are scaled to "
                "examples. Pass data or calibration too.",
            )
            assert isinstance(network, GraphNetwork)
            require_one_input(network.program)
        in_bytes = settings.runtime and isinstance(network, GraphNetwork)
        if train is None or (most.keys() <= {"max_bytes"} and not in_bytes):
            return cls(most)
        assert isinstance(network, GraphNetwork)
        if len(network.program.input_shapes) > 1:
            return cls(most)
        count = int(np.clip(_MEASURED_MACS // network.macs, _ROUGH_SAMPLE, SAMPLE))
        batches = network.view(train).at_most(count).batches()
        return cls(most, np.concatenate([as_array(next(tensors_in(x))) for x, _ in batches]))

    @property
    def sizes(self) -> dict[str, int]:
        """Those that every weight counts against, and that a file should therefore fill."""
        return {key: most for key, most in self.most.items() if key in ("max_bytes", "max_flash")}

    @property
    def for_firmware(self) -> bool:
        return bool(_LINKED & self.most.keys())

    @property
    def rough(self) -> "Limits":
        """Quicker to measure."""
        if self.examples is None:
            return self
        return replace(self, examples=self.examples[:: len(self.examples) // _ROUGH_SAMPLE or 1])

    def room(self, network: Network) -> int:
        """What `max_bytes` leaves for a file without its ranges."""
        if self.examples is None or not isinstance(network, GraphNetwork):
            return self.most["max_bytes"]
        return self.most["max_bytes"] - _RANGE_BYTES * len(network.program.shapes)

    def ranged(self, network: Network) -> Network:
        """As its file holds it."""
        if self.examples is None:
            return network
        assert isinstance(network, GraphNetwork)
        return GraphNetwork(with_ranges(network.program, self.examples))

    def used(self, ranged: Network, nbytes: int | None = None) -> dict[str, int]:
        """Of each limit. `nbytes` is the length of its file, if that is known."""
        used = {}
        if "max_bytes" in self.most:
            used["max_bytes"] = nbytes or len(ranged.encode().content)
        if isinstance(ranged, GraphNetwork):
            used["max_macs"] = ranged.program.nonzero_macs
            if self.for_firmware:
                firmware = Firmware(ranged.program)
                used |= {"max_flash": firmware.flash, "max_ram": firmware.ram}
        return {key: used[key] for key in self.most}

    def fullness(self, ranged: Network, used: Mapping[str, int]) -> float:
        """Of the room that the limits on size leave for weights. Code answers to no price."""
        shares = [used["max_bytes"] / self.most["max_bytes"]] if "max_bytes" in used else []
        if "max_flash" in used:
            assert isinstance(ranged, GraphNetwork)
            weights = Firmware(ranged.program).layout.weight_bytes
            shares.append(weights / max(self.most["max_flash"] - used["max_flash"] + weights, 1))
        return max(shares)

    def load(self, network: Network) -> float:
        """The largest share that it takes of any limit."""
        return self.share_of(self.used(self.ranged(network)))

    def share_of(self, used: Mapping[str, int]) -> float:
        return max((used[key] / limit for key, limit in self.most.items()), default=0)


def spelled(used: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {_UNITS[key]}" for key, count in used.items())

"""What a file may spend: size up to its limits, and accuracy up to the tolerance."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from bcdl.compression.evaluate.evaluator import Evaluator
from bcdl.compression.limits import Limits, spelled
from bcdl.compression.network.base import Network
from bcdl.compression.search import search
from bcdl.compression.settings import Settings
from bcdl.errors import BcdlError, require
from bcdl.model import CompressedModel


class Encoded(NamedTuple):
    network: Network  # as its stage made it, with each layer's origin
    file: CompressedModel
    decoded: Network  # what is evaluated
    used: dict[str, int]  # of each limit


@dataclass(frozen=True, eq=False)
class Budget:
    """With a limit on size, it is filled with the most accurate file. Without one, the tolerance
    is filled with the smallest."""

    settings: Settings
    limits: Limits
    evaluator: Evaluator | None
    base: Network | None = None  # what the tolerance counts from, if not the model

    def spend(
        self,
        prices: Sequence[float],
        make: Callable[[float], Network],
        share: float | None,
        **effort: Any,
    ) -> tuple[float, Network]:
        """The best of `prices` that go from fine to coarse, and what is made at it. A stage takes
        its `share` of the tolerance, and with None stays as fine as the limits allow. `effort`
        is for the search. If nothing fits, it is the smallest that still works."""
        if not self.limits.sizes:
            if self.evaluator and share:
                price, found = search(prices, make, lambda each: self.used(each, share), **effort)
            else:
                price, found = prices[0], make(prices[0])
            if self.limits.load(found) <= 1:
                return price, found
            prices = prices[prices.index(price) :]
        price, found = search(
            prices[::-1], make, lambda x: self.limits.load(x) * (not x.is_constant)
        )
        while found.is_constant and price != prices[0]:
            found = make(price := prices[prices.index(price) - 1])
        return price, found

    def used(self, network: Network, share: float = 1) -> float:
        """Of a stage's share of the tolerance. A file gets all of `max_error_increase`."""
        assert self.evaluator
        if self.settings.max_error_increase is None:
            return self.evaluator.used(network, self.base) / share
        if not network.is_quantised:
            return self.evaluator.used(network) / share
        if self.settings.runtime == "onnx" and network not in self.evaluator.shipped:
            network = self.encode(network).decoded
        return self.evaluator.used(network)

    def encode(self, network: Network) -> Encoded:
        file = CompressedModel(self.limits.ranged(network).encode().content)
        decoded = network.with_stored(file.stored)
        # A large file decodes a tensor whenever it is read, and evaluation reads each many times.
        if deferred := {key: w for key, w in decoded.weights.items() if w.is_deferred}:
            decoded = decoded.with_weights({key: decoded.stowed(w) for key, w in deferred.items()})
        if self.evaluator and file.runtime == "onnx":
            self.evaluator.shipped.add(decoded)
        return Encoded(network, file, decoded, self.limits.used(decoded, file.nbytes))

    def choose(self, files: Mapping[str, Encoded]) -> str:
        """The name of the best, so that a stage which does harm is undone."""
        files = {name: each for name, each in files.items() if not each.decoded.is_constant}
        given = self.settings.constraints or "these settings"
        require(files, f"No working model fits in {given}: no weight was left.")
        name = min(files, key=lambda name: self._rank(files[name]))
        best, most = files[name], self.limits.most
        if missed := {key: used for key, used in best.used.items() if used > most[key]}:
            given = " and ".join(f"{key}={most[key]}" for key in missed)
            raise BcdlError(f"No working model fits in {given}. The nearest was {spelled(missed)}.")
        if self._excess_error(best):
            assert self.evaluator
            added = self.evaluator.in_words(best.decoded)
            raise BcdlError(
                f"No model stays within max_error_increase={self.settings.max_error_increase}. "
                f"The nearest added {added}, at {best.file.nbytes} bytes."
            )
        return name

    def passed_over(self, tuned: Encoded, kept: Encoded, name: str) -> Iterator[str]:
        """A note on a fine-tuned file that lost by more than the tolerance. A tie is no news."""
        assert self.evaluator
        rises = [self.evaluator.increase(each.decoded) for each in (tuned, kept)]
        if rises[0] - rises[1] > self.evaluator.tolerance.judged[self.evaluator.measure]:
            yield (
                f"The {name} file is kept. The fine-tuned one took {tuned.file.nbytes:,} bytes and "
                f"added {self.evaluator.in_words(tuned.decoded)}, against {kept.file.nbytes:,} and "
                f"{rises[1]:z.2f}. Try more tune.epochs"
                + ("." if self.settings.constraints else ", or a lower tune.rate_weight.")
            )

    def _rank(self, each: Encoded) -> tuple[float, ...]:
        over = max(1, self.limits.share_of(each.used)), self._excess_error(each)
        if not self.evaluator:
            return over
        accuracy = self.evaluator.rank(each.decoded)
        if self.limits.sizes:
            return *over, *accuracy
        return *over, max(1, self.used(each.decoded)), each.file.nbytes, *accuracy

    def _excess_error(self, each: Encoded) -> float:
        allowed = self.settings.max_error_increase
        if allowed is None or not self.evaluator:
            return 0
        return max(0, self.evaluator.increase(each.decoded) - allowed)

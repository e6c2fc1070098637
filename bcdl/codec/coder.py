"""A binary arithmetic coder whose probabilities are learned as it goes, in integers alone.

A bit's log-odds is a sum of terms, one for each context that the bit falls in: its row, its
column, its neighbours. Each term is a Gaussian belief, which a Kalman step updates after every
bit. So a context seen twice has little say and learns fast, and no table is ever stored.

Encoder and decoder share one interface: each call takes the value to write, which the decoder
ignores, and returns the value written or read. One function thus describes both directions.
"""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from math import exp
from tempfile import SpooledTemporaryFile
from typing import Any, ClassVar

from bcdl.codec import VERSION, bulk
from bcdl.errors import require
from bcdl.graph.weights import Array

Term = list[int]  # mean and variance, in units of 2^-24

_ONE = 1 << 16  # probabilities are in units of 2^-16
_REACH = 704  # log-odds are in 64ths, within ±11
SIGMOID = [round(_ONE / (1 + exp((_REACH - i - 0.5) / 64))) for i in range(2 * _REACH)]
_MAX_LENGTH = 40
_PADDING = bytes(3)  # the decoder reads this far ahead
_HELD_BYTES = 1 << 26  # of blocks; more wait on disk, so that a long file is in memory only once
# The log-odds that some decisions start from. In a file of a kilobyte, each header bit counts.
_USUAL_ODDS: dict[Any, int] = {
    **dict.fromkeys(["weights only", "reshaped", "unequal", "task option", "pool option"], -3),
    "ranges": -5,
    "runtime": -8,
    **{"shifted": -3, ("levels", 0): -3},
    **{(name, 0): -3 for name in ("distance", "dilation", "columns", "keywords")},
    **{(name, 0): -2 for name in ("groups", "activation", "kind", "unit", "low", "names")},
    **{("size", length): 2 for length in range(3)},
    **{"modelled": 3, ("rank", 0): 4, ("ops", 0): 3, ("ops", 1): 2},
}


def term(variance: float) -> Term:
    """A new belief about a context's effect on the log-odds: 0, with this variance."""
    return [0, int(variance * (1 << 24))]


def terms(variance: float) -> defaultdict[Hashable, Term]:
    return defaultdict(lambda: term(variance))


class Coder:
    writes: ClassVar[bool]

    def __init__(self, version: int = VERSION) -> None:
        self.version, self.low, self.high = version, 0, 0xFFFFFFFF
        self._named = terms(4)
        for name, odds in _USUAL_ODDS.items() if version > 1 else ():
            self._named[name][0] = odds << 24

    def bit(self, contexts: Sequence[Term], bit: int = 0) -> int:
        mean = variance = 0
        for context in contexts:
            mean += context[0]
            variance += context[1]
        index = (mean >> 18) + _REACH
        p = SIGMOID[0 if index < 0 else index if index < 2 * _REACH else -1]
        bit = self.code(p, bit)
        curvature = p * (_ONE - p) >> 16
        damping = _ONE + (curvature * variance >> 24)
        pull = ((bit << 16) - p << 16) // damping
        certainty = (curvature << 16) // damping
        for context in contexts:
            variance = context[1]
            context[0] += variance * pull >> 16
            context[1] = variance - ((variance * certainty >> 16) * variance >> 24)
        return bit

    def flag(self, name: Hashable, value: bool = False) -> bool:
        return bool(self.bit([self._named[name]], value))

    def natural(self, name: Hashable, value: int = 0, shared: Sequence[Term] = ()) -> int:
        """A number from 0: the length of value + 1 in unary, then its bits below the first."""
        value += 1
        length = 0
        while self.bit([self._named[name, length], *shared], value >> length > 1):
            length += 1
            require(length <= _MAX_LENGTH, "a number is too long")
        number = 1
        for place in reversed(range(length)):
            bit = value >> place & 1
            if number < 4:
                number += number + self.bit([self._named[name, length, number]], bit)
            else:
                number += number + self.code(_ONE // 2, bit)
        return number - 1

    def integer(self, name: Hashable, value: int = 0) -> int:
        size = self.natural(name, abs(value))
        return -size if size and self.flag((name, "negative"), value < 0) else size

    def raw(self, width: int, value: int = 0) -> int:
        """Bits that no model predicts, highest first."""
        places = reversed(range(width))
        return sum(self.code(_ONE // 2, value >> place & 1) << place for place in places)

    def code(self, p: int, bit: int) -> int:
        """Narrows the interval by a bit that is 1 with probability p."""
        raise NotImplementedError

    def block(self, content: bytes = b"") -> bytes | memoryview:
        """Bytes that another coder has made. They lie behind the stream, the first block last."""
        raise NotImplementedError

    def in_bulk(self, values: Array) -> Array:
        """Integers, as a block. A reader passes any array of their shape."""
        if not self.writes:
            return bulk.decode(self.block(), values.shape)
        self.block(bulk.encode(values))
        return values

    @property
    def spent(self) -> int:
        """The bytes written or read so far."""
        raise NotImplementedError


class Encoder(Coder):
    writes = True

    def __init__(self) -> None:
        super().__init__()
        self.written = bytearray()
        self._blocks, self._ends = SpooledTemporaryFile(_HELD_BYTES), [0]  # noqa: SIM115
        weakref.finalize(self, self._blocks.close)

    @property
    def spent(self) -> int:
        return len(self.written) + self._ends[-1]

    def block(self, content: bytes = b"") -> bytes:
        self.natural("block", len(content))
        self._ends.append(self._ends[-1] + self._blocks.write(content))
        return content

    def code(self, p: int, bit: int) -> int:
        middle = self.low + ((self.high - self.low) * p >> 16)
        if bit:
            self.high = middle
        else:
            self.low = middle + 1
        while self.low >> 24 == self.high >> 24:
            self.written.append(self.low >> 24)
            self.low = self.low << 8 & 0xFFFFFFFF
            self.high = self.high << 8 & 0xFFFFFFFF | 0xFF
        return int(bit)

    def finish(self) -> bytes:
        return b"".join(self.pieces())

    def pieces(self) -> Iterator[bytes]:
        # With three zero bytes after it, this lies inside the interval. The decoder appends them.
        yield bytes([*self.written, (self.low >> 24) + 1])
        if len(self._ends) > 1:
            yield _PADDING
        for end, start in pairwise(reversed(self._ends)):
            self._blocks.seek(start)
            yield self._blocks.read(end - start)


class Decoder(Coder):
    writes = False

    def __init__(self, content: bytes | memoryview, version: int = VERSION) -> None:
        super().__init__(version)
        self.content = memoryview(content)
        self.point, self.position = int.from_bytes((bytes(content[:4]) + _PADDING)[:4]), 4
        self.end = len(content) + len(_PADDING)  # of the stream, as far as its blocks are known

    @property
    def spent(self) -> int:
        return self.position - 4 + max(0, len(self.content) - self.end)

    def block(self, content: bytes = b"") -> memoryview:
        stop = min(self.end, len(self.content))
        self.end = stop - self.natural("block")
        require(self.position <= self.end, "a block is longer than the file")
        return self.content[self.end : stop]

    def code(self, p: int, bit: int) -> int:
        middle = self.low + ((self.high - self.low) * p >> 16)
        if self.point <= middle:
            bit, self.high = 1, middle
        else:
            bit, self.low = 0, middle + 1
        while self.low >> 24 == self.high >> 24:
            require(self.position < self.end, "the coded stream ends early")
            byte = self.content[self.position] if self.position < len(self.content) else 0
            self.point = self.point << 8 & 0xFFFFFFFF | byte
            self.position += 1
            self.low = self.low << 8 & 0xFFFFFFFF
            self.high = self.high << 8 & 0xFFFFFFFF | 0xFF
        return bit

    def finish(self) -> None:
        require(self.position == self.end, "the coded stream has bytes left over")

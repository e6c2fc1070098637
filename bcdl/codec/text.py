"""Names in the coded stream. Most resemble the one before: layer.1.bias, or t8 after t7."""

import re
from itertools import takewhile

from bcdl.codec.coder import Coder, terms
from bcdl.errors import require
from bcdl.graph import limits

_END = 0xFF  # UTF-8 never holds this byte
_LAST_NUMBER = re.compile(rb"\d{1,18}(?=\D*\Z)")


class Names:
    """Codes one name after another, in either direction."""

    def __init__(self, coder: Coder) -> None:
        self.coder, self.previous, self.total = coder, b"", 0
        self.alone, self.after_one, self.after_two = terms(2), terms(1), terms(4)

    def __call__(self, name: str = "") -> str:
        coder, given = self.coder, name.encode(errors="surrogatepass")
        following = _LAST_NUMBER.sub(lambda n: b"%0*d" % (len(n[0]), int(n[0]) + 1), self.previous)
        if following != self.previous and coder.flag("next name", given == following):
            letters = self._counted(following)
        else:
            shared = sum(takewhile(bool, map(int.__eq__, self.previous, given)))
            shared = coder.natural("shared letters", shared) if self.previous else 0
            require(shared <= len(self.previous), "a name shares more letters than there are")
            letters = self._spelt(self._counted(self.previous[:shared]), given)
        self.previous = letters
        return letters.decode(errors="surrogatepass")

    def _spelt(self, start: bytes, given: bytes) -> bytes:
        letters = bytearray(start)
        while True:
            byte = given[len(letters)] if len(letters) < len(given) else _END
            before, node = bytes(letters[-2:]), 1
            for place in reversed(range(8)):
                contexts = [self.after_one[before[-1:], node], self.after_two[before, node]]
                node += node + self.coder.bit([self.alone[node], *contexts], byte >> place & 1)
            if node & 0xFF == _END:
                self._counted(b" ")
                return bytes(letters)
            letters += self._counted(bytes([node & 0xFF]))

    def _counted(self, letters: bytes) -> bytes:
        self.total = limits.within(
            "bytes of names", self.total + len(letters), limits.MAX_NAME_BYTES
        )
        return letters

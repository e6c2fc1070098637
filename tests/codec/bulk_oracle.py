"""A slow reader of docs/format-bulk.md, which shares no code with bcdl, numpy or constriction."""

from bisect import bisect_right
from itertools import accumulate
from math import isqrt, prod

TOTAL = 1 << 24


class Stream:
    def __init__(self, content):
        content = content.rstrip(b"\0")
        places = range(0, len(content), 4)
        self.words = [int.from_bytes(content[i : i + 4], "little") for i in places]
        self.state = self.words.pop() << 32 | self.words.pop()

    def advance(self, start, frequency):
        self.state = frequency * (self.state >> 24) + self.state % TOTAL - start
        if self.state < 1 << 32:
            self.state = self.state << 32 | self.words.pop()

    def number(self, size):
        each = TOTAL // size
        s = min(self.state % TOTAL // each, size - 1)
        self.advance(s * each, each if s < size - 1 else TOTAL - s * each)
        return s

    def run(self, count):
        if not count:
            return []
        mirrored, left, weight = self.number(2), count, []
        for _ in range(self.number(65 if mirrored else 129) + 1):
            root = self.number(isqrt(left) + 1)
            left -= root * root
            weight.append(root * (root + 1))
        if mirrored:
            weight = [2 * weight[0], *(w for w in weight[1:] for _ in "+-")]
        used = [s for s, w in enumerate(weight) if w]
        frequency = [w and 1 + w * (TOTAL - len(used)) // sum(weight) for w in weight]
        frequency[used[0]] += TOTAL - sum(frequency)
        starts, symbols = [0, *accumulate(frequency)], []
        for _ in range(count):
            symbols.append(s := bisect_right(starts, self.state % TOTAL) - 1)
            self.advance(starts[s], frequency[s])
        return symbols

    def labels(self, lines):
        scales = self.run(lines)
        filled = [line for line in range(lines) if scales[line]]
        leans = self.run(len(filled))
        return {line: (scales[line], lean) for line, lean in zip(filled, leans, strict=True)}


def signed(s):
    return (s + 1) // 2 if s % 2 else -s // 2


def decode(content, shape):
    """The weights as a flat list, and the names of the parts of the format that they use."""
    stream, width, taps = Stream(content), prod(shape[1:]), prod(shape[2:])
    predicted = 2 <= taps <= 64 and stream.number(2)
    coefficients = [*map(signed, stream.run(predicted * taps * (taps - 1) // 2))]
    centre = stream.number(65535) - 32767 if stream.number(2) else 0
    rows, columns = stream.labels(shape[0]), stream.labels(width)

    groups = {}
    for row, down in rows.items():
        for column, across in columns.items():
            label = down[0] + across[0], down[1] + across[1]
            groups.setdefault(label, []).append((down, row * width + column))
    weights = [centre] * prod(shape)
    for _, group in sorted(groups.items()):
        for token, (_, place) in zip(stream.run(len(group)), sorted(group), strict=True):
            size = k = abs(signed(token))
            if k >= 16:
                span = 2 ** (k // 4 - 2)
                size = (4 + k % 4) * span + stream.number(span)
            weights[place] += size if token % 2 else -size
    assert (stream.words, stream.state) == ([], 1 << 32)

    for start in range(0, len(weights), taps) if predicted else ():
        c = iter(coefficients)
        for t in range(start + 1, start + taps):
            total = sum(next(c) * weight for weight in weights[start:t])
            nearest = (total + 16) >> 5
            weights[t] = nearest + weights[t] if total >= 32 * nearest else nearest - weights[t]

    parts = {"prediction": predicted, "centre": centre, "padding": content[-1] == 0}
    for axis, labels, lines in ("row", rows, shape[0]), ("column", columns, width):
        parts[f"empty {axis}"] = len(labels) < lines
        parts[f"{axis} scale"] = len({scale for scale, _ in labels.values()}) > 1
        parts[f"{axis} lean"] = len({lean for _, lean in labels.values()}) > 1
    return weights, {name for name, used in parts.items() if used}

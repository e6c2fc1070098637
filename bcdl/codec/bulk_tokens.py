"""A bulk weight is a token, which says its sign and roughly its size, and then its low bits.

Token 0 is zero. Tokens 2k - 1 and 2k are the positive and negative numbers of the kth range of
sizes: one size each up to 15, then four ranges to each doubling.
"""

import numpy as np

from bcdl.graph.weights import Array

EXACT = 15
_EDGES = np.array([*range(1, EXACT + 1), *((4 + k % 4) << (2 + k // 4) for k in range(50))])

# Each token's value nearest to zero, and how many values it stands for.
FIRST = np.array([0, *np.outer(_EDGES[:-1], [1, -1]).flat], np.int32)
SPAN = np.array([1, *np.diff(_EDGES).repeat(2)], np.int32)

_POSITIVE = np.arange(1, len(SPAN), 2, dtype=np.uint8).repeat(SPAN[1::2])
_TOKENS = np.concatenate([np.zeros(1, np.uint8), _POSITIVE, _POSITIVE[::-1] + 1])


def tokens_of(values: Array) -> Array:
    return _TOKENS.take(values)  # negative values index it from its end

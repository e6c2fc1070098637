"""From a table's named columns to a net's inputs. It needs numpy alone."""

import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Literal

import numpy as np

from bcdl.data.arrays import allocate, chunks
from bcdl.data.wording import listed
from bcdl.errors import BcdlError, require
from bcdl.graph.program import Column

Decimal = Literal["point", "comma"]
Warn = Callable[[str], None]
FLAGS = {"false": 0.0, "no": 0.0, "true": 1.0, "yes": 1.0}


def matrix(
    columns: Sequence[Column], table: Any, warn: Warn = warnings.warn, exact: bool = False
) -> np.ndarray:
    """A row of float32 inputs for each row of a mapping of columns, or of a DataFrame.

    Columns go by name, and others are ignored. An unknown category sets none of its inputs.
    Unless `exact`, a category may be in other capitals.
    """
    require(columns, "This model was not trained on named columns. Give it an array.")
    keys = {tidy(key): key for key in (table if isinstance(table, Mapping) else table.columns)}
    missing = [name for name, _ in columns if name not in keys]
    require(not missing, f"The table lacks these columns of the model's: {listed(missing)}.")
    values: list[np.ndarray] = []
    for column in columns:
        given = np.atleast_1d(table[keys[column.name]])
        require(
            given.ndim == 1 and len(given) == len(values[0] if values else given),
            f"Column {column.name!r} has the shape {given.shape}. Give each one value a row.",
        )
        values.append(
            _codes(column, given, warn, exact) if column.categories else _floats(column, given)
        )
    widths = [len(column.categories) or 1 for column in columns]
    inputs = allocate((len(values[0]), sum(widths)), np.float32)
    for rows in chunks(inputs):
        parts = [
            value[rows, None] == np.arange(width) if column.categories else value[rows, None]
            for column, value, width in zip(columns, values, widths, strict=True)
        ]
        inputs[rows] = np.concatenate(parts, 1, dtype=np.float32)
    return inputs


def tidy(name: object) -> str:
    """A column's name or a category, however it was padded, wrapped or composed."""
    return unicodedata.normalize("NFC", " ".join(str(name).split()))


def likeness(value: object) -> str:
    """What the spellings of one word share. In a symbol, such as Aa or mW, capitals count."""
    word = unicodedata.normalize("NFKC", tidy(value)).rstrip(".")
    return word.casefold() if len(word) > 2 or word.lower() in (*FLAGS, "ok") else word


def respelled(splits: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each text as the training data most often spells it."""
    counts = Counter(splits["train"].ravel().tolist())
    usual = {likeness(text): text for text in sorted(counts, key=lambda t: (counts[t], t))}
    spell = np.frompyfunc(cache(lambda text: usual.get(likeness(text), text)), 1, 1)
    return {split: spell(texts) for split, texts in splits.items()}


def _floats(column: Column, given: np.ndarray) -> np.ndarray:
    if given.dtype.kind in "OU":
        given = np.array([FLAGS.get(tidy(value).lower(), value) for value in given], object)
    try:
        numbers = given.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise BcdlError(f"Column {column.name!r} must hold numbers: {error}.") from error
    for row in np.flatnonzero(~(np.abs(numbers) <= np.finfo(np.float32).max))[:1]:
        raise BcdlError(
            f"Row {row} of column {column.name!r} is missing, infinite or too large for float32. "
            "Put a number there, or drop the row."
        )
    return numbers


def _codes(column: Column, given: np.ndarray, warn: Warn, exact: bool) -> np.ndarray:
    """The position of each value among the categories, or -1."""
    positions = {category: index for index, category in enumerate(column.categories)}
    alike = {} if exact else {likeness(name): index for name, index in positions.items()}
    cells, codes = given.tolist(), {}
    for value in dict.fromkeys(cells):
        if value is None or (isinstance(value, float) and np.isnan(value)) or not tidy(value):
            raise BcdlError(
                f"Row {cells.index(value)} of column {column.name!r} is missing. "
                "Fill it in, or drop the row."
            )
        # A DataFrame may hold the category 3 as 3.0.
        codes[value] = positions.get(str(value).removesuffix(".0"), alike.get(likeness(value), -1))
        codes[value] = positions.get(tidy(value), codes[value])
    if unknown := [value for value, code in codes.items() if code < 0]:
        warn(
            f"Column {column.name!r} has values that training did not see: {listed(unknown)}. "
            "They count as none of its categories."
        )
    return np.array([codes[value] for value in cells], np.int32)

"""The attributes that a module's forward names, for code that can be neither run nor traced."""

import dis
import inspect
from collections.abc import Iterator
from itertools import groupby

from torch import nn

_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def attribute_chains(kind: type[nn.Module]) -> Iterator[list[str]]:
    """["fc", "weight"] for each `self.fc.weight` in `forward`, or in a method that it names."""
    methods = ["forward"]
    for name in methods:
        method = inspect.unwrap(getattr(kind, name))
        # torch's encoder layer reads weights on its fused path alone, which `convert` closes.
        if not inspect.isfunction(method) or method is nn.TransformerEncoderLayer.forward:
            continue
        code = (step for step in dis.get_instructions(method) if step.opname != "EXTENDED_ARG")
        for loads, steps in groupby(code, lambda step: step.opname in _LOADS):
            if loads:
                chain = [step.argval for step in steps]
                yield chain
                if chain[0] not in methods and hasattr(kind, chain[0]):
                    methods.append(chain[0])

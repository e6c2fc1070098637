"""What a rule is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bcdl.capture.traced import Traced
from bcdl.errors import require
from bcdl.graph.ops import Shape


@dataclass(frozen=True)
class Call:
    name: str
    given: dict[str, Any]  # by the names in the operator's schema, with defaults filled in
    results: list[Shape]  # without the batch
    origin: str  # the module whose weight is the second argument

    def __getitem__(self, name: str) -> Any:
        return self.given.get(name)

    @property
    def result(self) -> Shape:
        return self.results[0]

    @property
    def x(self) -> Traced:
        """The first argument, for an operator whose others must be constants."""
        first, *others = self.given.values()
        alone = isinstance(first, Traced) and not any(isinstance(x, Traced) for x in others)
        require(alone, "only its first argument may depend on the input")
        return first


Rule = Callable[[Call], Traced | list[Traced]]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def axis_of(dim: int, shape: Shape) -> int:
    """torch's `dim` as an axis of one example."""
    require(dim % (len(shape) + 1), "it moves numbers between examples")
    return dim % (len(shape) + 1) - 1

"""Schedules: the share of the peak learning rate, given the share of the run that has passed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import cos, pi

from bcdl.errors import require

Schedule = Callable[[float], float]


@dataclass(frozen=True)
class Linear:
    """Holds, and then falls in a line to 0."""

    hold: float = 0.5

    def __post_init__(self) -> None:
        require(0 <= self.hold <= 1, f"schedule.hold must be from 0 to 1, not {self.hold}.")

    def __call__(self, passed: float) -> float:
        return 1.0 if passed <= self.hold else (1 - passed) / (1 - self.hold)


@dataclass(frozen=True)
class Cosine:
    """Rises in a line, and then falls along half a cosine to 0."""

    warmup: float = 0.0

    def __post_init__(self) -> None:
        require(0 <= self.warmup < 1, f"schedule.warmup must be in [0, 1), not {self.warmup}.")

    def __call__(self, passed: float) -> float:
        if passed < self.warmup:
            return passed / self.warmup
        return (1 + cos(pi * (passed - self.warmup) / (1 - self.warmup))) / 2


@dataclass(frozen=True)
class Steps:
    """Falls by a factor at each of these shares."""

    at: list[float] = field(default_factory=list)
    factor: float = 0.1

    def __post_init__(self) -> None:
        inside = all(0 < share < 1 for share in self.at)
        require(inside, f"schedule.at takes shares of the run between 0 and 1, not {self.at}.")
        require(0 < self.factor <= 1, f"schedule.factor must be in (0, 1], not {self.factor}.")

    def __call__(self, passed: float) -> float:
        return self.factor ** sum(passed >= share for share in self.at)

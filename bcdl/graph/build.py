"""How a program is to be built as integer C."""

from typing import Literal, NamedTuple, get_args

from bcdl.errors import require

Optimize = Literal["size", "speed"]


class Build(NamedTuple):
    """What the schedule of its integer C is chosen by. A limit of 0 is none."""

    optimize: Optimize = "size"
    max_flash: int = 0
    max_ram: int = 0


def check_optimize(optimize: object) -> None:
    require(
        optimize in (None, *get_args(Optimize)), f"optimize is size or speed, not {optimize!r}."
    )

"""What each process of a job does, under torchrun or as one of several tasks of a Slurm job."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from bcdl.errors import BcdlError

Result = TypeVar("Result")


def led(work: Callable[[], Result]) -> Result | None:
    """Rank 0 does `work`, and the others help with its training until it ends."""
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return work()
    from bcdl.training import team, trainer

    with team.joined() as rank:
        if rank:
            trainer.assist()
            return None
        try:
            return work()
        finally:
            with suppress(BcdlError):  # they may have been stopped first
                team.send(None)

"""Running out of memory, as a message that names the keys to lower."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from bcdl.errors import BcdlError
from bcdl.runs.config.schema import Config, Group

# torch has a class for this on CUDA alone. Elsewhere only the words of a RuntimeError tell.
_REFUSAL = re.compile(
    r"DefaultCPUAllocator|out of memory|bad_alloc|ALLOC_FAILED|size calculation overflowed"
)


class OutOfMemory(BcdlError):
    pass


@contextmanager
def enough_memory(remedy: str) -> Iterator[None]:
    """Where these are nested, the innermost gives the remedy."""
    try:
        yield
    except OutOfMemory:
        raise
    except Exception as error:
        if _ran_out(error):
            raise OutOfMemory(f"There is not enough memory. {remedy}") from error
        raise


def smaller_net(net: Group, key: str = "net") -> str:
    """The remedy for a net that is too large. Its whole numbers are its sizes."""
    sizes = [f"{key}.{name}" for name, value in net.items() if type(value) in (int, list)]
    return f"Lower {' or '.join(sizes)}." if sizes else f"Choose a smaller {key}."


def smaller_job(command: str, config: Config) -> str:
    """The remedy once the data and the net are there."""
    trains, tunes = command in ("train", "run"), command in ("compress", "run")
    teacher = config.teacher
    teaches = tunes and bool(teacher.net or teacher.model)
    batches = (
        ("train", config.train.batch_size, trains),
        ("tune", config.tune.batch_size, tunes),
        ("teacher.train", teacher.train.batch_size, teaches),
    )
    keys = [f"{key}.batch_size (now {size})" for key, size, used in batches if used]
    remedy = f"Lower {' or '.join(keys or ['data.limit'])}."
    return f"{remedy} If that is not enough: {smaller_net(config.net)}" if trains else remedy


def _ran_out(error: BaseException | None) -> bool:
    """Looks at causes too: an error inside a user's net arrives wrapped in a message."""
    return error is not None and (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or (isinstance(error, RuntimeError) and bool(_REFUSAL.search(str(error))))
        or _ran_out(error.__cause__)
    )

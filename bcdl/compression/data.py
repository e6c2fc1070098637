"""The examples of a job."""

from dataclasses import dataclass, replace

from bcdl.capture.calls import tensors_in
from bcdl.data.examples import BATCH_FLOATS, Source
from bcdl.errors import require
from bcdl.tasks.check import VALIDATION

_OUTPUTS_A_FLOAT = 32  # outputs are the last feature map, and so count less than inputs


@dataclass(frozen=True)
class Data:
    train: Source  # is calibrated and tuned on
    val: Source  # chooses, and checks
    val_is: str = VALIDATION  # one of `tasks.check.DATA`
    tunes: bool = True

    def __post_init__(self) -> None:
        require(
            self.train.labelled or len(self.train) == 1 or _varies(self.train),
            "The inputs to calibrate on are all the same, so a file could ignore its input and "
            "pass the check. Give real ones, or none.",
        )

    @property
    def labelled(self) -> bool:
        return self.train.labelled

    @property
    def telling(self) -> Source:
        """What the task is read from. Beside calibration, only validation may have targets."""
        return self.val if self.val.labelled and not self.labelled else self.train

    def for_outputs(self, numbers: int) -> "Data":
        """In batches that suit a model which gives so many for one example."""
        most = max(1, BATCH_FLOATS * _OUTPUTS_A_FLOAT // max(numbers, 1))
        train, val = (each.in_batches_of_at_most(most) for each in (self.train, self.val))
        return replace(self, train=train, val=train if self.train is self.val else val)


def _varies(examples: Source) -> bool:
    first = list(tensors_in(examples.batch(slice(0, 1))[0]))
    return any(
        x.shape[1:] != one.shape[1:] or (x != one).any()
        for inputs, _ in examples.batches()
        for x, one in zip(tensors_in(inputs), first, strict=True)
    )

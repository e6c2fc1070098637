"""What removing groups has gained: multiply-adds by counting, and latency by the clock."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Speed:
    share: float  # of the multiply-adds
    milliseconds: tuple[float, float]  # before and after
    where: str

    def __str__(self) -> str:
        before, after = self.milliseconds
        return (
            f"It keeps {self.share:.1%} of the multiply-adds. The example took {before:.3g} ms and "
            f"now takes {after:.3g} ms, which is {before / after:.2f}x as fast ({self.where})."
        )

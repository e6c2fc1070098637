"""A user's sound clips, with one folder for each class."""

from dataclasses import replace
from math import log2
from pathlib import Path
from statistics import mode
from typing import Annotated

import numpy as np
from pydantic import Field

from bcdl.data.dataset import Dataset
from bcdl.data.folders import labelled_files
from bcdl.data.sounds import find_sounds, is_cut, rate_and_seconds, read_sound
from bcdl.data.splits import assemble
from bcdl.errors import require
from bcdl.graph.limits import MAX_CHANNELS
from bcdl.graph.ops.audio import FRAMES, LogMel
from bcdl.graph.program import Signature
from bcdl.tasks import Kind

_LOWEST_RATE = 1000
_HIGHEST_DEFAULT_RATE = 16_000  # speech has little above 8 kHz
_FRAME_SECONDS, _LONGEST_DEFAULT = 0.032, 10
_LEVELS = 32  # the floor lies so many doublings of power below what 16 bits can hold


def load(
    path: str | Path | None,
    seconds: float | None = None,
    rate: Annotated[int, Field(ge=_LOWEST_RATE, le=192_000)] | None = None,
    bands: int = 16,
    frame: int | None = None,
    hop: int | None = None,
    val_size: float = 0.1,
    test_size: float = 0.1,
    limit: int | None = None,
    group: str | None = None,
    task: Kind | None = None,
    legacy: bool = False,
) -> Dataset:
    """`legacy` is for stored runs of version 2, which took clips whose ends are missing."""
    found = labelled_files(path, find_sounds, "sounds", group, task)
    train, rows = found.files["train"], found.divide(val_size, test_size)
    rates, lengths = zip(*map(rate_and_seconds, train), strict=True)
    if seconds is None:
        seconds = max(1, round(4 * float(np.quantile(lengths, 0.95)) + 0.4) / 4)
        require(
            seconds <= _LONGEST_DEFAULT,
            f"These clips last up to {max(lengths):.0f} s. Cut them to the sound that matters, or "
            "say with data.seconds how much of each one's start the model should hear.",
        )
    if rate is None:
        rate = min(max(mode(rates), _LOWEST_RATE), _HIGHEST_DEFAULT_RATE)
    front_end = _front_end(rate, frame, hop, bands)
    require(
        front_end.frame <= seconds * rate <= MAX_CHANNELS,
        f"data.seconds={seconds} must be from {front_end.frame / rate:g}, which is one frame, to "
        f"{MAX_CHANNELS // rate} at this sample rate.",
    )
    samples, notes = round(seconds * rate), found.notes
    inputs = found.decode(lambda clip: read_sound(clip, rate, samples, legacy), (samples,), "int16")
    clips = [file for paths in found.files.values() for file in paths]
    if cut := [file for file in clips if is_cut(file, rate, samples)]:
        notes.append(
            f"{len(cut):,} of {len(clips):,} clips, such as {cut[0]}, are longer than "
            f"data.seconds={seconds:g}, and lose their ends."
        )
    signature = Signature((samples,), rate=rate)
    data = assemble(inputs, found.targets, signature, rows, limit, found.groups, notes)
    return replace(data, front_end=front_end)


def _front_end(rate: int, frame: int | None, hop: int | None, bands: int) -> LogMel:
    if frame is None:
        frame = min(FRAMES, key=lambda size: abs(log2(size / rate / _FRAME_SECONDS)))
    require(
        frame in FRAMES,
        f"data.frame={frame} must be a power of two from {FRAMES[0]} to {FRAMES[-1]}, or null.",
    )
    hop = frame * 3 // 4 if hop is None else hop
    require(0 < hop <= frame, f"data.hop={hop} must be from 1 to {frame}, which is data.frame.")
    require(
        0 < bands < frame // 2,
        f"data.bands={bands} must be from 1 to {frame // 2 - 1}, with data.frame={frame}.",
    )
    return LogMel(rate, frame, hop, bands, 2 * round(log2(frame << 15)) - _LEVELS)

"""A user's sound clips, with one folder for each class."""

from collections import Counter
from dataclasses import replace
from math import log2
from pathlib import Path

import numpy as np
from tqdm import tqdm

from bcdl.data.arrays import allocate
from bcdl.data.dataset import Dataset
from bcdl.data.labelled_files import LabelledFiles
from bcdl.data.sounds import find_sounds, rate_and_seconds, read_sound
from bcdl.errors import require
from bcdl.graph.limits import MAX_CHANNELS
from bcdl.graph.ops.audio import FRAMES, LogMel
from bcdl.graph.program import Signature
from bcdl.tasks import Kind

_RATES = range(1000, 192_001)
_HIGHEST_DEFAULT_RATE = 16_000  # speech has little above 8 kHz
_FRAME_SECONDS, _LONGEST_DEFAULT = 0.032, 10
_LEVELS = 32  # the floor lies so many doublings of power below what 16 bits can hold


def load(
    path: str | Path | None,
    seconds: float | None = None,
    rate: int | None = None,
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
    """`legacy` takes clips whose ends are missing, as the jobs of versions 1 and 2 did."""
    found = LabelledFiles.under(path, "audio_folder", find_sounds, "sounds", "wav", group, task)
    rows = found.divide(val_size, test_size)
    rates, lengths = zip(*map(rate_and_seconds, found.files["train"]), strict=True)
    if seconds is None:
        seconds = max(1, round(4 * float(np.quantile(lengths, 0.95)) + 0.4) / 4)
        require(
            seconds <= _LONGEST_DEFAULT,
            f"These clips last up to {max(lengths):.0f} s. Cut them to the sound that matters, or "
            "say with data.seconds how much of each one's start the model should hear.",
        )
    if rate is None:
        [(usual, _)] = Counter(rates).most_common(1)
        rate = min(max(usual, _RATES[0]), _HIGHEST_DEFAULT_RATE)
    front_end = _front_end(rate, frame, hop, bands)
    require(
        front_end.frame <= seconds * rate <= MAX_CHANNELS,
        f"data.seconds={seconds} must be from {front_end.frame / rate:g}, which is one frame, to "
        f"{MAX_CHANNELS // rate} at this sample rate.",
    )
    samples, inputs, cut = round(seconds * rate), {}, []
    for split, paths in found.files.items():
        inputs[split] = allocate((len(paths), samples), np.int16)
        for row, file in enumerate(tqdm(paths, f"Reading {split}", leave=False, disable=None)):
            inputs[split][row], was_cut = read_sound(file, rate, samples, legacy)
            cut += [file] * was_cut
    if cut:
        found.notes.append(
            f"{len(cut):,} of {sum(map(len, inputs.values())):,} clips, such as {cut[0]}, are "
            f"longer than data.seconds={seconds:g}, and lose their ends."
        )
    dataset = found.assemble(inputs, Signature((samples,), rate=rate), rows, limit)
    return replace(dataset, front_end=front_end)


def _front_end(rate: int, frame: int | None, hop: int | None, bands: int) -> LogMel:
    require(rate in _RATES, f"data.rate={rate} must be from {_RATES[0]} to {_RATES[-1]}, or null.")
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

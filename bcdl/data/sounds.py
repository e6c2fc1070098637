"""Finding and decoding sound files. Training and prediction share this, so they cannot differ."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from math import ceil
from pathlib import Path

import numpy as np
import soundfile
import soxr

from bcdl.data.images import find_files
from bcdl.errors import BcdlError, require

# libsndfile cannot read the last three. They are listed so that they are named, not left out.
_SUFFIXES = {".aif", ".aiff", ".flac", ".mp3", ".ogg", ".opus", ".wav", ".wave"}
_SUFFIXES |= {".aac", ".m4a", ".wma"}
_FULL_SCALE = 1 << 15
_LOUDEST = 4  # times full scale; lossy codecs and mixing overshoot a little
_LOOK_AHEAD = 0.1  # seconds past a clip's end, which the resampler's filter reads

find_sounds = partial(find_files, suffixes=_SUFFIXES)


def sample_rate(path: Path) -> int:
    with _opened(path) as sound:
        return sound.samplerate


def read_sound(path: Path, rate: int, samples: int) -> tuple[np.ndarray, bool]:
    """One channel of 16-bit values, cut or padded with silence at the end; and if it was cut."""
    with _opened(path) as sound:
        wanted = min(ceil((samples / rate + _LOOK_AHEAD) * sound.samplerate), sound.frames)
        channels, own_rate = sound.read(wanted, "float32", always_2d=True), sound.samplerate
        require(len(channels), "it holds no samples")
        require(
            np.abs(channels).max() <= _LOUDEST,
            "its samples are floats that do not lie between -1 and 1, so their scale is unknown",
        )
    mono = channels.mean(1)
    mono = mono if own_rate == rate else soxr.resample(mono, own_rate, rate)
    clip = np.zeros(samples, np.int16)
    clip[: len(mono)] = np.rint(mono[:samples] * _FULL_SCALE).clip(-_FULL_SCALE, _FULL_SCALE - 1)
    return clip, len(mono) > samples


@contextmanager
def _opened(path: Path) -> Iterator[soundfile.SoundFile]:
    try:
        # Python opens any name, and says why if it cannot.
        with path.open("rb") as file, soundfile.SoundFile(file.fileno(), closefd=False) as sound:
            yield sound
    except (OSError, soundfile.SoundFileError, BcdlError) as error:
        unknown = isinstance(error, soundfile.SoundFileError)
        cause = "it is damaged, or in a format that libsndfile cannot read" if unknown else error
        raise BcdlError(
            f"Cannot read the sound {path}: {cause}. Save it again as a 16-bit WAV, or remove it."
        ) from error

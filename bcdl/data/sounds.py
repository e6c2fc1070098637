"""Finding and decoding sound files. Training and prediction share this, so they cannot differ."""

import os
import re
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
_FAINT = 0.1  # of a clip's peak
_LOOK_AHEAD = 0.1  # seconds past a clip's end, which the resampler's filter reads

find_sounds = partial(find_files, suffixes=_SUFFIXES)


def rate_and_seconds(path: Path) -> tuple[int, float]:
    with _opened(path) as sound:
        return sound.samplerate, sound.frames / sound.samplerate


def is_cut(path: Path, rate: int, samples: int) -> bool:
    return round(rate_and_seconds(path)[1] * rate) > samples


def read_sound(path: Path, rate: int, samples: int, legacy: bool = False) -> np.ndarray:
    """One channel of 16-bit values, cut or padded with silence at the end."""
    with _opened(path) as sound:
        wanted = min(ceil((samples / rate + _LOOK_AHEAD) * sound.samplerate), sound.frames)
        channels, own_rate = sound.read(wanted, "float32", always_2d=True), sound.samplerate
        require(len(channels), "it holds no samples")
        require(legacy or not _ends_early(sound, len(channels), wanted), "its end is missing")
        require(
            np.abs(channels).max() <= _LOUDEST,
            "its samples are floats that do not lie between -1 and 1, so their scale is unknown",
        )
    mono = channels.mean(1)
    mono = mono if own_rate == rate else soxr.resample(mono, own_rate, rate)
    clip = np.zeros(samples, np.int16)
    clip[: len(mono)] = np.rint(mono[:samples] * _FULL_SCALE).clip(-_FULL_SCALE, _FULL_SCALE - 1)
    return clip


def check_heard(path: Path, seconds: float) -> None:
    """Refuses a clip that is nearly silent for as long as a model listens."""
    with _opened(path) as sound:
        parts = sound.blocks(ceil(seconds * sound.samplerate), dtype="float32")
        peaks = [float(np.abs(part).max(initial=0)) for part in parts]
    require(
        _FAINT * max(peaks) <= peaks[0],
        f"The model hears only the first {seconds:g} s of {path}, and its sound comes later, near "
        f"{seconds * np.argmax(peaks):g} s. Cut the clip to that part.",
    )


def _ends_early(sound: soundfile.SoundFile, read: int, wanted: int) -> bool:
    """libsndfile reads what there is, and only logs that the header promised more."""
    if sound.format == "MP3":  # without this header, the length is a guess
        return read < 0.9 * wanted and bool(
            re.search(b"Xing|Info", Path(os.fsdecode(sound.name)).read_bytes())
        )
    sizes = re.findall(r"(?:data|SSND) *: (\d+) \(should be (\d+)", sound.extra_info)
    # A recorder that writes to a pipe states a size of some gigabytes.
    short = any(int(found) < 0.99 * int(stated) < 1 << 30 for stated, found in sizes)
    return short or (read == sound.frames and "Junk after the last page" in sound.extra_info)


@contextmanager
def _opened(path: Path) -> Iterator[soundfile.SoundFile]:
    # libsndfile needs the suffix of an MP3 that does not begin with a frame.
    name = str(path) if os.name == "nt" else os.fsencode(path)
    try:
        # Python says why a file cannot be opened.
        with path.open("rb"), soundfile.SoundFile(name) as sound:
            yield sound
    except (OSError, soundfile.SoundFileError, BcdlError) as error:
        unknown = isinstance(error, soundfile.SoundFileError)
        cause = "it is damaged, or in a format that libsndfile cannot read" if unknown else error
        raise BcdlError(
            f"Cannot read the sound {path}: {cause}. Save it again as a 16-bit WAV, or remove it."
        ) from error

"""Finding and decoding image files. Training and prediction share this, so they cannot differ."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from bcdl.errors import BcdlError, require

MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels

# Pillow cannot read HEIC. It is listed so that such photos are named, not silently left out.
_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
}
_STRAY = (".", "__MACOSX", "@eaDir")  # hidden files, and what Finder and Synology leave behind
_QUARTER_TURNS = (5, 6, 7, 8)  # among the EXIF orientations


def entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith(_STRAY))
    except OSError as error:
        raise BcdlError(f"Cannot list the folder {folder}: {error.strerror}.") from error


def find_files(folder: Path, suffixes: Container[str]) -> list[Path]:
    """Those at any depth, in an order that is the same on every machine."""
    found = []
    for path in entries(folder):
        if path.is_dir():
            found += find_files(path, suffixes)
        elif path.suffix.lower() in suffixes:
            found.append(path)
    return found


find_images = partial(find_files, suffixes=_SUFFIXES)


def measure(path: Path) -> tuple[int, int, int]:
    """Upright height and width, and 1 for a grey image or 3 for a coloured one."""
    with _opened(path) as image:
        width, height = image.size
        # Pillow already reports a TIFF's size upright.
        turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        if turned and image.format != "TIFF":
            width, height = height, width
        return height, width, 1 if Image.getmodebase(image.mode) == "L" else 3


def read_image(path: Path, height: int, width: int, channels: int) -> np.ndarray:
    """The image as a viewer shows it, stretched to bytes of shape (height, width, channels)."""
    with _opened(path) as file:
        side = 2 * max(height, width)
        file.draft(None, (side, side))  # a large JPEG decodes far faster at a smaller scale
        file.load()  # which already turns a TIFF
        file.getexif()
        file.info.pop("exif", None)  # or it is written again, which fails on a malformed field
        ImageOps.exif_transpose(file, in_place=True)
        image = _eight_bit(file)
        if image.has_transparency_data and MODES[channels] != "RGBA":
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert(MODES[channels]).resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, channels)


def deep_range(path: Path) -> tuple[int, int] | None:
    """The least and greatest value of an image that has more than 8 bits."""
    with _opened(path) as image:
        values = np.asarray(image) if image.mode.startswith("I") else None
        return None if values is None else (int(values.min()), int(values.max()))


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deeper images at 255, which turns them white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    require(
        image.mode != "F" and values.min() >= 0 and values.max() <= 0xFFFF,
        "its values are neither 8-bit nor 16-bit, so their range is unknown",
    )
    return Image.fromarray(np.rint(values / 257).astype(np.uint8))


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        # Given a path, Pillow maps an uncompressed TIFF, and garbles one that is rotated.
        with path.open("rb") as file, Image.open(file) as image:
            yield image
    except Exception as error:  # damaged pixels or metadata can raise nearly anything
        unknown = isinstance(error, UnidentifiedImageError)
        cause = "it is damaged, or in a format that Pillow cannot read" if unknown else error
        raise BcdlError(
            f"Cannot read the image {path}: {cause}. Save it again as PNG or JPEG, or remove it."
        ) from error

"""Weights in their original places, as pictures."""

import io
from math import ceil, prod
from typing import NamedTuple

import numpy as np
from matplotlib.colors import to_rgb
from PIL import Image

from bcdl.graph.program import Program
from bcdl.report.canvas import BLUE, ORANGE, data_uri
from bcdl.runs.store.records import LayerRecord

_LARGEST = (320, 1024)  # rows and columns that are drawn
_SHADES = 4  # on each side of zero; few shades keep the page small


class Picture(NamedTuple):
    name: str
    uri: str
    shape: tuple[int, ...]
    kept: int
    total: int
    sampled: bool = False


def file_weights(program: Program, layers: list[LayerRecord]) -> dict[str, np.ndarray]:
    """The file's weights at their dense size, with zeros for the rows and columns that went."""
    weights = {}
    for layer, op in zip(layers, program.layers.values(), strict=True):
        if layer.dense_shape is None or layer.rows is None or layer.columns is None:
            continue
        kept = op.weights.real
        dense = np.zeros((*layer.dense_shape[:2], *kept.shape[2:]), np.float32)
        dense[np.ix_(layer.rows, layer.columns)] = kept
        weights[layer.name] = dense
    return weights


def weight_picture(name: str, weight: np.ndarray) -> Picture:
    """A row for each output. Zeros are white; a conv's kernels lie flat, side by side."""
    matrix = weight.reshape(len(weight), -1)
    down, across = (ceil(n / most) for n, most in zip(matrix.shape, _LARGEST, strict=True))
    drawn = np.nan_to_num(matrix[::down, ::across].astype(np.float32))
    full = np.quantile(abs(drawn[drawn != 0]), 0.95) if drawn.any() else 1
    shades = np.sign(drawn) * np.ceil(abs(drawn).clip(max=full) / full * _SHADES)
    kept = int(np.count_nonzero(matrix))
    return Picture(name, _png(shades), weight.shape, kept, matrix.size, down * across > 1)


def input_map(first_weight: np.ndarray, shape: list[int]) -> Picture | None:
    """The inputs that a dense first layer still reads. A conv reads every pixel alike."""
    if first_weight.shape[1:] != (prod(shape),):
        return None
    read = first_weight.any(0)
    if len(shape) == 3:
        share = read.reshape(shape).mean(0)
    else:
        share = read.reshape(-1, shape[-1]).astype(float)
    name = "Pixels kept" if len(shape) == 3 else "Inputs kept"
    return Picture(name, _png(np.ceil(share * _SHADES)), share.shape, int(read.sum()), read.size)


def _png(shades: np.ndarray) -> str:
    """Negative shades are orange and positive ones blue. The faintest still differs from white."""
    strength = np.linspace(0.3, 1, _SHADES)[:, None]
    orange, blue = (1 - strength * (1 - np.array(to_rgb(colour))) for colour in (ORANGE, BLUE))
    palette = np.vstack([orange[::-1], np.ones(3), blue])
    image = Image.fromarray((shades + _SHADES).astype(np.uint8))
    image.putpalette(np.rint(palette * 255).astype(np.uint8).tobytes())
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return data_uri(buffer.getvalue(), "png")

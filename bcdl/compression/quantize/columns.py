"""A step for each column, times each row's.

Given the columns that are rounded after it, an error in column j costs its Cholesky pivot squared.
Steps in inverse proportion to the pivots make those costs equal, which is the cheapest way to any
divergence (reverse water-filling). Powers of two win nearly all of that.
"""

from dataclasses import replace

from torch import Tensor

from bcdl.codec.shifts import MAX_SHIFT
from bcdl.compression.quantize.laplace import rounded
from bcdl.compression.quantize.layer import Layer, cholesky

_FEWEST_ROWS = 256  # that pay for storing a column's step
_COARSEST = 2  # doublings of the median column's step


def rounded_by_columns(
    layer: Layer, price: float, limit: int, paths: int
) -> tuple[Tensor, Tensor, Tensor, float]:
    """As `rounded`. A column's values are multiples of its power of two, and so is its limit."""
    (rows, width), columns = layer.weight.shape, layer.columns
    tall = rows >= max(width, _FEWEST_ROWS)  # or else one more factorisation is not worth its time
    if not (tall and price) or columns is None or len(columns) > 1 or layer.kept is not None:
        return rounded(layer, price, limit, paths)
    order = columns[0].diagonal().argsort()
    pivots = cholesky(columns[:, order][:, :, order])[0].diagonal()[order.argsort()]
    powers = (pivots.median() / pivots).log2().round().clamp(_COARSEST - MAX_SHIFT, _COARSEST)
    scales = powers.exp2()
    scaled = replace(
        layer, weight=layer.weight / scales, columns=columns * scales * scales[:, None]
    )
    coarsest = layer.coarsest_steps / (scaled.variances * scales.square().mean()).sqrt()
    mean = None if layer.mean is None else layer.mean * scales
    scaled = replace(scaled, coarsest=coarsest, mean=mean)
    values, steps, bias, bias_step = rounded(scaled, price, limit, paths)
    return values.mul_(scales / scales.min()), steps * scales.min(), bias, bias_step

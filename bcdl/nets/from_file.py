"""A net from a TFLite or ONNX file, fitted to the data's layout."""

from collections.abc import Sequence
from math import prod

from torch import nn

from bcdl.capture.readers import read_model
from bcdl.capture.readers.layers import chain
from bcdl.errors import BcdlError, require
from bcdl.nets.shapes import check_fits


def build(shape: Sequence[int], classes: int, source: str) -> nn.Module:
    """Data reaches a net channels first. Where the file wants them last, capturing a graph
    cancels that move against the file's own."""
    net = read_model(source)
    require(len(net.input_shapes) == 1, f"{source} takes several inputs. Use bcdl.read_model.")
    wanted, axes = net.input_shapes[0], range(1, len(shape) + 1)
    for order in ([*axes], [*axes[1:], 1]):
        sides = [n for n in (shape[axis - 1] for axis in order) if n > 1]
        flat = prod(sides) == prod(wanted) and min(len(sides), len(wanted)) == 1 and len(sides) < 3
        if flat or sides == [n for n in wanted if n > 1]:
            break
    else:
        raise BcdlError(
            f"{source} takes examples of the shape {wanted}, and the data's are {tuple(shape)}, "
            "channels first. Name your data with data=, which is else MNIST. Image folders take "
            "data.size and data.channels, npz files data.layout, and logs data.window."
        )
    fitted = chain(lambda x: x.permute(0, *order).reshape(len(x), *wanted), net)
    check_fits(source, fitted, shape, classes)
    return fitted

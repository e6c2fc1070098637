"""A program as a torch module."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bcdl.capture.calls import tensors_in
from bcdl.graph import ops
from bcdl.graph.ops.resampling import Taps
from bcdl.graph.program import Program
from bcdl.graph.weights import along_channels
from bcdl.methods.products import conv2d, spread, taken

_ACTIVATIONS: dict[ops.ActivationKind, Callable[..., Tensor]] = {
    "relu": F.relu,
    "clip": F.hardtanh,
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "selu": F.selu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "softplus": F.softplus,
    "mish": F.mish,
}


class OpModule(nn.Module):
    """One op, with its arrays as tensors."""

    index: Tensor
    scale: Tensor
    shift: Tensor
    window: Tensor
    members: Tensor

    def __init__(self, op: ops.Op, *xs: ops.Shape) -> None:
        super().__init__()
        self.op = op
        if isinstance(op, ops.Layer):
            self.weight = nn.Parameter(torch.tensor(op.weights.real))
            self.bias = nn.Parameter(torch.tensor(op.weights.bias))
        elif isinstance(op, ops.Affine):
            self.register_buffer("scale", torch.tensor(along_channels(op.scale, len(xs[0]))))
            self.register_buffer("shift", torch.tensor(along_channels(op.shift, len(xs[0]))))
        elif isinstance(op, ops.Take | ops.Spread):
            self.register_buffer("index", torch.tensor(np.flatnonzero(op.mask)))
        elif isinstance(op, ops.Crop | ops.Resize):
            self.axes = nn.Sequential(*(_Pass(*each) for each in op.passes(xs[0]).items()))
        elif isinstance(op, ops.LogMel):
            for name, table in (("window", op.window), ("members", op.members * 2.0**-op.floor)):
                self.register_buffer(name, torch.tensor(table), persistent=False)

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        match op := self.op:
            case ops.Dense():
                return F.linear(x, self.weight, self.bias)
            case ops.Conv():
                return _convolve(op, x, self.weight, self.bias)
            case ops.Activation():
                return _ACTIVATIONS[op.kind](x, *op.settings)
            case ops.Reshape() | ops.Input() | ops.Output():
                return x.reshape(-1, *op.target)
            case ops.Take():
                return taken(x, 1, self.index)
            case ops.Pool(kind="max"):
                return F.max_pool2d(x, op.kernel, op.stride, op.padding, ceil_mode=op.ceil_mode)
            case ops.Pool():
                return F.avg_pool2d(
                    x, op.kernel, op.stride, op.padding, op.ceil_mode, op.count_padding
                )
            case ops.AdaptivePool(kind="max"):
                return F.adaptive_max_pool2d(x, op.size)
            case ops.AdaptivePool():
                return F.adaptive_avg_pool2d(x, op.size)
            case ops.Softmax():
                return x.log_softmax(1) if op.log else x.softmax(1)
            case ops.Affine():
                return x * self.scale + self.shift
            case ops.LayerNorm():
                return F.layer_norm(x.movedim(1, -1), x.shape[1:2], eps=op.eps).movedim(-1, 1)
            case ops.GroupNorm():
                groups = x.reshape(x.shape[0], x.shape[1] // op.width, -1)
                return F.layer_norm(groups, groups.shape[2:], eps=op.eps).reshape(x.shape)
            case ops.Permute():
                return x.reshape(-1, *op.split).permute(op.batched_order).reshape(-1, *op.target)
            case ops.Pad():
                return F.pad(x, (*op.padding[1], *op.padding[0]), op.mode, op.fill or None)
            case ops.Crop() | ops.Resize():
                return self.axes(x)
            case ops.Spread():
                return spread(x, 1, self.index, len(op.mask))
            case ops.Arithmetic():
                return op.function(x, *others)
            case ops.Join():
                return torch.cat([x, *others], 2 + op.axis)
            case ops.Concat():
                return torch.cat([x, *others], 1)
            case ops.LogMel():
                bins = torch.fft.rfft(x.unfold(1, op.frame, op.hop) * self.window)
                power = F.linear(bins.real.square().addcmul(bins.imag, bins.imag), self.members.T)
                return power.clamp(min=1).log2().transpose(1, 2).contiguous().unsqueeze(2)
        raise NotImplementedError(op)


class _Pass(nn.Module):
    """Resamples one axis."""

    low: Tensor
    high: Tensor
    share: Tensor

    def __init__(self, axis: int, taps: Taps) -> None:
        super().__init__()
        low, high, share = taps
        self.dim, self.blends = 2 + axis, bool(share.any())
        self.register_buffer("low", torch.tensor(low))
        self.register_buffer("high", torch.tensor(high))
        self.register_buffer("share", torch.tensor(along_channels(share, 2 - axis)))

    def forward(self, x: Tensor) -> Tensor:
        low = x.index_select(self.dim, self.low)
        return (
            low + (x.index_select(self.dim, self.high) - low) * self.share if self.blends else low
        )


def _convolve(op: ops.Conv, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    (top, bottom), (left, right) = op.padding
    if (top, left) != (bottom, right):
        x, top, left = F.pad(x, (left, right, top, bottom)), 0, 0
    geometry = op.stride, (top, left), op.dilation, op.groups
    if not x.is_cpu or torch.compiler.is_exporting():
        return F.conv2d(x, weight, bias, *geometry)
    # Channels last is far faster, above all for pooling.
    return conv2d(x.to(memory_format=torch.channels_last), weight, bias, *geometry)


class ProgramModule(nn.Module):
    """Takes what `predict` takes, as float tensors."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        self.nodes = nn.ModuleList(
            OpModule(op, *program.sources(index)) for index, (op, _) in enumerate(program.nodes)
        )

    def forward(self, /, *inputs: Any, **keywords: Any) -> Any:
        """One tensor, or a tuple if there are several outputs. It ignores arguments that hold no
        tensor, which were built in when the model was captured."""
        program, nodes = self.program, list(self.nodes)
        xs = list(tensors_in([*inputs, *map(keywords.get, program.keywords)]))
        xs = [x if x.is_floating_point() else x.float() for x in xs]  # such as bytes of images
        if tuple(x.shape[1:] for x in xs) != program.input_shapes or len(xs) > 1:
            program.check_batches([x.shape for x in xs])
        if program.signature.layout == "channels_last":
            xs[0] = xs[0].reshape(-1, *program.signature.shape).movedim(-1, 1)
        xs[0] = xs[0].reshape(-1, *program.shapes[0])
        ys = program.run(xs, lambda index, values: nodes[index](*values))
        shaped = zip(ys, program.output_shapes, strict=True)
        ys = [y.reshape(-1, *shape).contiguous() for y, shape in shaped]  # not channels last
        return tuple(ys) if len(ys) > 1 else ys[0]

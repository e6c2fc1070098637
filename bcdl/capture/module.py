"""A program as a torch module."""

from collections.abc import Callable, Mapping
from typing import assert_never

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bcdl.graph import ops
from bcdl.graph.program import Program
from bcdl.graph.weights import along_channels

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

    def __init__(self, op: ops.Op, rank: int) -> None:
        super().__init__()
        self.op = op
        if isinstance(op, ops.Layer):
            self.weight = nn.Parameter(torch.tensor(op.weights.real))
            self.bias = nn.Parameter(torch.tensor(op.weights.bias))
        elif isinstance(op, ops.Affine):
            self.register_buffer("scale", torch.tensor(along_channels(op.scale, rank)))
            self.register_buffer("shift", torch.tensor(along_channels(op.shift, rank)))
        elif isinstance(op, ops.Take | ops.Spread):
            self.register_buffer("index", torch.tensor(np.flatnonzero(op.mask)))

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        match op := self.op:
            case ops.Dense() | ops.Conv():
                return apply_layer(op, x, self.weight, self.bias)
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
            case ops.Activation():
                return _ACTIVATIONS[op.kind](x, *op.constants)
            case ops.Softmax():
                return x.log_softmax(1) if op.log else x.softmax(1)
            case ops.Affine():
                return x * self.scale + self.shift
            case ops.Reshape():
                return x.reshape(-1, *op.target)
            case ops.Take():
                return x.index_select(1, self.index)
            case ops.Spread():
                zeros = x.new_zeros(x.shape[0], len(op.mask), *x.shape[2:])
                return zeros.index_copy(1, self.index, x)
            case ops.Add():
                return x + others[0]
            case ops.Concat():
                return torch.cat([x, *others], 1)
        assert_never(op)


def apply_layer(op: ops.Layer, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if isinstance(op, ops.Dense):
        return F.linear(x, weight, bias)
    (top, bottom), (left, right) = op.padding
    if (top, left) != (bottom, right):
        x, top, left = F.pad(x, (left, right, top, bottom)), 0, 0
    if x.is_cpu and not torch.compiler.is_exporting():
        x = x.to(memory_format=torch.channels_last)  # far faster, above all for pooling
    return F.conv2d(x, weight, bias, op.stride, (top, left), op.dilation, op.groups)


class ProgramModule(nn.Module):
    """Takes what `predict` takes, as a float tensor. `stand_ins` replace the ops of some nodes."""

    def __init__(self, program: Program, stand_ins: Mapping[int, nn.Module] | None = None) -> None:
        super().__init__()
        self.program = program
        stand_ins = stand_ins or {}
        self.nodes = nn.ModuleList(
            stand_ins.get(index) or OpModule(op, len(program.shapes[index + 1]))
            for index, (op, _) in enumerate(program.nodes)
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.program.signature.layout == "channels_last":
            x = x.movedim(-1, 1)
        x = x.reshape(-1, *self.program.shapes[0])
        x = self.program.run(x, lambda index, xs: self.nodes[index](*xs))
        return x.reshape(-1, *self.program.output_shape)

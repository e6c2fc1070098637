"""Quantised programs built by hand or at random, for the tests of the file and the exports."""

from math import gcd, prod
from typing import get_args

import numpy as np

from bcdl.graph import ops
from bcdl.graph.program import PIXEL_SCALE, PIXEL_SHIFT, Node, Program, Signature
from bcdl.graph.weights import Weights
from bcdl.tasks.task import Task

CONSTANTS = {"clip": (-0.5, 1.25), "leaky_relu": (0.125,), "elu": (0.75,)}
ACTIVATIONS = [
    ops.Activation(kind, CONSTANTS.get(kind, ())) for kind in get_args(ops.ActivationKind)
]
NAMES = ("猫", 'say "hi"\\', "what??/", "*/ end /*", "é1\n%s", "", "Ωμέγα", "قط", "🐈", "{{ x }}")


class Builder:
    """Each method adds an op, and returns the number of its value. The input is value 0."""

    def __init__(self, signature, seed=0, names=()):
        self.task = Task(names=names) if names else None
        self.signature, self.nodes, self.rng = signature, [], np.random.default_rng(seed)

    def program(self, output_shape=None):
        return Program(self.signature, tuple(self.nodes), output_shape or self.shape(-1), self.task)

    def shape(self, x):
        return Program(self.signature, tuple(self.nodes), ()).shapes[x]

    def add(self, op, *inputs):
        self.nodes.append(Node(op, inputs))
        return len(self.nodes)

    def weights(self, shape, largest=20, density=0.7, row_steps=False):
        """Scaled by powers of two, so that outputs stay about as large as inputs."""
        values = self.rng.integers(-largest, largest + 1, shape)
        values = (values * (self.rng.random(shape) < density)).astype(np.int32)
        norm = max(1, np.linalg.norm(values.reshape(shape[0], -1), axis=1).mean())
        exponents = self.rng.integers(0, 2, shape[0] if row_steps else 1) - int(np.log2(norm))
        bias = (self.rng.integers(-9, 10, shape[0]) / 16).astype(np.float32)
        return Weights(values, np.exp2(exponents).astype(np.float32), bias, 1 / 16)

    def dense(self, x, outputs, **options):
        return self.add(ops.Dense(self.weights((outputs, *self.shape(x)), **options)), x)

    def conv(self, x, outputs, kernel, *, weights=None, groups=1, **geometry):
        shape = (outputs, self.shape(x)[0] // groups, *kernel)
        op = ops.Conv(self.weights(shape, **weights or {}), groups=groups, **geometry)
        return self.add(op, x)

    def relu(self, x):
        return self.add(ops.Activation("relu"), x)

    def flatten(self, x):
        return self.add(ops.Reshape((prod(self.shape(x)),)), x)

    def affine(self, x, channels):
        return self.add(ops.Affine(*self.rng.standard_normal((2, channels), np.float32)), x)

    def scale_pixels(self):
        return self.add(ops.Affine(*np.float32([[PIXEL_SCALE], [PIXEL_SHIFT]])), 0)

    def mask(self, length, kept):
        return self.rng.permutation(length) < kept

    def side_by_side(self, values):
        self.add(ops.Concat(), *[self.flatten(value) for value in values])
        return self.program()


def every_op():
    """Each op, activation and awkward geometry makes its own part of the output."""
    b = Builder(Signature((4, 11, 9)))
    flat = b.flatten(0)
    small = b.dense(flat, 7)
    wide = b.add(ops.Affine(*np.float32([[40], [0]])), b.dense(flat, 24))
    parts = [
        b.conv(0, 6, (2, 5), stride=(2, 3), padding=((0, 2), (3, 1)), dilation=(3, 1), groups=2),
        b.conv(0, 8, (3, 3), padding=((1, 1), (1, 1)), groups=4, weights={"row_steps": True}),
        b.conv(0, 1, (1, 2), dilation=(1, 4), weights={"largest": 32767}),
        b.conv(0, 3, (9, 8), weights={"density": 0.03}),
        b.conv(0, 2, (1, 1), stride=(5, 4), padding=((3, 0), (0, 6))),
        b.dense(flat, 40, density=0.004),  # empty rows, and gaps wider than a byte
        b.dense(flat, 5, density=0.1, largest=300, row_steps=True),
        b.dense(flat, 3, density=0),
        b.affine(0, 4),
        b.affine(small, 7),
        b.add(ops.Take(b.mask(4, 2)), 0),
        b.add(ops.Take(b.mask(396, 50)), flat),
        b.add(ops.Spread(b.mask(9, 4)), 0),
        b.add(ops.Spread(b.mask(20, 7)), small),
        b.add(ops.Add(), small, small),
        b.add(ops.Concat(), 0, b.relu(0), 0),
        b.add(ops.Softmax(log=False), b.add(ops.Reshape((6, 2, 33)), 0)),
        b.add(ops.Activation("clip", (0.25, np.inf)), small),
    ]
    maps = [b.add(ops.Pool("max", k, k), 0) for k in ((11, 9), (1, 9), (11, 1))]
    maps += [b.conv(0, 1, (1, 1)), b.conv(0, 4, (1, 1))]
    positive = b.add(ops.Activation("clip", (0.5, 2.0)), maps[0])
    parts += [b.add(ops.Multiply(), b.relu(x), b.conv(0, 4, (1, 1))) for x in maps]
    parts += [
        b.add(ops.Subtract(), maps[1], maps[2]),
        b.add(ops.Add(), 0, maps[3]),
        b.add(ops.Divide(), maps[4], positive),
        b.add(ops.Multiply(), small, b.dense(flat, 1)),
        b.add(ops.Affine(np.float32([1.125, 0.25, 6, 1]), np.float32([0.125, -3, 0, 99])), 0),
        b.add(ops.Affine(np.ones(4, np.float32), np.float32([0.1, 2, 3, 4])), 0),
        b.add(ops.LayerNorm(1 / 64), maps[4]),
        b.add(ops.LayerNorm(1 / 64), small),
        b.add(ops.GroupNorm(2, 1 / 64), maps[4]),
        b.add(ops.GroupNorm(8, 1 / 64), wide),
        b.add(ops.LogMel(8000, 64, 50, 9, 5), flat),
        b.add(ops.LogMel(1000, 16, 3, 7, 13), wide),
        b.add(ops.Permute((2, 2, 99), (1, 0, 2), (4, 11, 9)), maps[4]),
        b.add(ops.Permute((2, 2, 11, 9), (2, 0, 3, 1), (1, 22, 18)), 0),
        b.add(ops.Permute((4, 6), (1, 0), (24,)), wide),
        b.add(ops.Join(0), maps[4], maps[2], 0),
        b.add(ops.Join(1), maps[1], b.relu(maps[4])),
        b.add(ops.Crop((range(1, 10, 3), range(2, 9))), maps[4]),
        b.add(ops.Pad("constant", ((0, 2), (1, 0)), -1.5), maps[4]),
        b.add(ops.Resize("linear", (5, 9), (2.0, 0.0)), 0),
        b.add(ops.Softmax(log=True), b.add(ops.Pad("constant", ((0, 0), (1, 1))), 0)),
    ]
    parts += [b.add(ops.Pad(mode, ((2, 0), (3, 8))), 0) for mode in get_args(ops.PadMode)]
    parts += [b.add(ops.Resize(mode, (7, 20)), 0) for mode in get_args(ops.ResizeMode)]
    parts += [b.add(op, x) for op in ACTIVATIONS for x in (small, wide)]
    parts += [b.add(ops.Softmax(log), x) for log in (False, True) for x in (0, wide)]
    for kind in ("max", "average"):
        pools = [
            ops.Pool(kind, (2, 2), (2, 2)),
            ops.Pool(kind, (3, 2), (3, 2), ceil_mode=True),
            ops.Pool(kind, (2, 2), (2, 2), (1, 1), ceil_mode=True),  # drops a window of padding
            ops.Pool(kind, (3, 4), (4, 3), (1, 2), ceil_mode=True, count_padding=True),
            ops.Pool(kind, (4, 3), (2, 1), (1, 1), ceil_mode=True, count_padding=True),
            ops.Pool(kind, (5, 1), (1, 4), (2, 0)),
            ops.AdaptivePool(kind, (4, 5)),
            ops.AdaptivePool(kind, (13, 1)),
        ]
        parts += [b.add(pool, 0) for pool in pools]
    return b.side_by_side(parts)


def residual():
    """Colour images with their channels last, through blocks whose branches lost channels."""
    b = Builder(Signature((12, 10, 3), "channels_last", pixels=True), names=NAMES)
    same = {"padding": ((1, 1), (1, 1))}
    x = b.relu(b.conv(b.scale_pixels(), 6, (3, 3), **same))
    x = b.relu(b.add(ops.Add(), b.conv(b.relu(b.conv(x, 4, (3, 3), **same)), 6, (3, 3), **same), x))
    branch = b.relu(b.conv(b.add(ops.Take(b.mask(6, 5)), x), 3, (3, 3), stride=(2, 2), **same))
    branch = b.add(ops.Spread(b.mask(8, 5)), b.conv(branch, 5, (3, 3), **same))
    x = b.relu(b.add(ops.Add(), branch, b.conv(x, 8, (1, 1), stride=(2, 2))))
    b.dense(b.flatten(b.add(ops.Pool("average", (6, 5), (6, 5)), x)), 10)
    return b.program()


def small_lenet():
    b = Builder(Signature((28, 28), "grey", pixels=True))
    x = b.scale_pixels()
    for filters in (5, 4):
        x = b.add(ops.Pool("max", (2, 2), (2, 2)), b.relu(b.conv(x, filters, (5, 5))))
    b.dense(b.relu(b.dense(b.add(ops.Take(b.mask(64, 40)), b.flatten(x)), 12, density=0.2)), 10)
    return b.program()


def signal():
    """A 1-D convolution over (length, channels), whose output is no vector."""
    b = Builder(Signature((15, 2), "channels_last"))
    b.conv(0, 3, (1, 4), stride=(1, 2))
    return b.program((3, 6))


def several_ports():
    """Four inputs, of which one is unread. The first output is not the last to be computed."""
    b = Builder(Signature((2, 5, 4)))
    settings, gain, _ = (b.add(ops.Input(shape)) for shape in ((3,), (), (2, 2)))
    gate = b.add(ops.Reshape((4, 1, 1)), b.add(ops.Multiply(), b.dense(settings, 4), gain))
    mask = b.add(ops.Multiply(), b.conv(0, 4, (2, 2)), gate)
    summary = b.dense(b.flatten(b.relu(mask)), 6)
    for x, shape in ((summary, (2, 3)), (settings, (3,)), (summary, (6,))):
        b.add(ops.Output(shape), x)
    b.add(ops.Reshape(b.shape(mask)), mask)
    return b.program()


def only_a_reshape():
    b = Builder(Signature((2, 3)))
    b.flatten(0)
    return b.program()


def random_program(seed, length=14):
    """A random graph, in which values live for very different spans."""
    b = Builder(Signature((4, 6, 5)), seed)
    for _ in range(length):
        _add_random_op(b, max(0, len(b.nodes) + 1 - int(b.rng.geometric(0.7))))
    read = {value for node in b.nodes for value in node.inputs}
    return b.side_by_side([value for value in range(len(b.nodes) + 1) if value not in read])


def _add_random_op(b, x):
    def pick(*choices):
        return choices[b.rng.integers(len(choices))]

    def pair(low, high):
        return tuple(b.rng.integers(low, high + 1, 2).tolist())

    shape = b.shape(x)
    twin = pick(*(value for value in range(len(b.nodes) + 1) if b.shape(value) == shape))
    weights = {"largest": pick(1, 127, 128, 32767), "density": pick(0.1, 1)}
    weights["row_steps"] = pick(False, True)
    kind, flags = pick("max", "average"), (pick(False, True), pick(False, True))
    choices = [
        lambda: b.add(pick(*ACTIVATIONS), x),
        lambda: b.add(ops.Add(), x, twin),
        lambda: b.add(ops.Add(), twin, b.relu(x)),
        lambda: b.affine(x, pick(1, shape[0])),
        lambda: b.add(pick(ops.Multiply(), ops.Subtract()), x, _gate(b, twin, flags)),
        lambda: pick(
            lambda: b.add(ops.Concat(), twin, x),
            lambda: b.add(ops.Softmax(flags[0]), x),
            lambda: b.add(ops.Take(b.mask(shape[0], (shape[0] + 1) // 2)), x),
            lambda: b.add(ops.Spread(b.mask(shape[0] + 2, shape[0])), x),
            lambda: b.add(ops.Reshape(shape[::-1]), x),
            lambda: b.add(ops.Permute(shape, tuple(range(len(shape)))[::-1], shape), x),
            lambda: b.add(ops.LayerNorm(0.25), x),
            lambda: b.add(ops.GroupNorm(pick(1, shape[0], gcd(shape[0], 2)), 0.25), x),
        )(),
    ]
    if len(shape) == 1:
        return pick(*choices, lambda: b.dense(x, pick(1, 6, shape[0]), **weights))()
    groups, padding = pick(1, shape[0]), (pair(1, 2), pair(1, 2))
    geometry = {"stride": pair(1, 2), "dilation": pair(1, 2), "padding": padding, "groups": groups}
    return pick(
        *choices,
        lambda: b.conv(x, groups * pick(1, 2), pair(1, 2), weights=weights, **geometry),
        lambda: b.conv(x, shape[0], (3, 3), weights=weights, padding=((1, 1), (1, 1))),
        lambda: b.add(ops.Pool(kind, pair(2, 3), pair(1, 3), (1, 1), *flags), x),
        lambda: b.add(ops.Pool(kind, (3, 3), (1, 1), (1, 1)), x),
        lambda: b.add(ops.AdaptivePool(kind, pair(1, 7)), x),
        lambda: b.flatten(x),
        lambda: pick(
            lambda: b.add(ops.Join(pick(0, 1)), x, twin),
            lambda: b.add(ops.Crop(tuple(range(n // 3, n, pick(1, 2)) for n in shape[1:])), x),
            lambda: b.add(ops.Pad("constant", padding, pick(0, 1.5)), x),
            lambda: b.add(ops.Pad("replicate", padding), x),
            lambda: b.add(ops.Resize(pick(*get_args(ops.ResizeMode)), pair(1, 7)), x),
        )(),
    )()


def _gate(b, x, flags):
    """A bounded value that broadcasts against x."""
    channels, *sides = b.shape(x)
    if flags[0] and sides:
        x = b.add(ops.AdaptivePool("average", (1, 1)), x)
    if flags[1]:
        x = b.add(ops.Take(b.mask(channels, 1)), x)
    return b.add(ops.Activation("tanh"), x)


def batches_for(program, count):
    """One for each input."""
    rng = np.random.default_rng(2)
    others = [rng.standard_normal((count, *s), np.float32) for s in program.input_shapes[1:]]
    return [inputs_for(program, count), *others]


def listed(outputs):
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def inputs_for(program, count):
    rng, shape = np.random.default_rng(1), (count, *program.signature.shape)
    x = rng.integers(0, 256, shape) if program.signature.pixels else rng.standard_normal(shape)
    return x.astype(np.float32)


BY_HAND = [every_op, residual, small_lenet, signal, several_ports, only_a_reshape]

"""Random nets of the ops that have an integer form."""

from dataclasses import replace

import numpy as np
from programs import ACTIVATIONS, Builder

from bcdl.export.integer import Firmware
from bcdl.graph import ops
from bcdl.graph.program import Signature
from bcdl.graph.ranges import with_ranges

SIGNATURES = [
    Signature((13, 11), "grey", pixels=True),
    Signature((10, 12, 3), "channels_last", pixels=True),
    Signature((2, 1, 149)),
    Signature((23,)),
]


def examples(program, count=32, seed=0):
    rng, shape = np.random.default_rng(seed), (count, *program.signature.shape)
    if program.signature.pixels:
        return rng.integers(0, 256, shape).astype(np.float32)
    x = rng.standard_normal(shape, np.float32)
    if program.signature.rate:  # from a whisper to clipping
        return np.clip(np.rint(x * np.geomspace(1, 2**16, count)[:, None]), -(2**15), 2**15 - 1)
    return x


def measured(program):
    return with_ranges(program, examples(program))


def small_net(seed, length=7):
    b = Builder(SIGNATURES[seed % len(SIGNATURES)], seed)
    x = b.scale_pixels() if b.signature.pixels else b.affine(0, b.shape(0)[0])
    for _ in range(length):
        x = _after(b, x)
    if b.rng.random() < 0.8:
        b.dense(b.flatten(x), 5)
    return measured(b.program())


def sound_net(seed):
    """A front end, and strided convolutions over its frames."""
    b = Builder(Signature((400,), rate=8000), seed)
    frame = int(b.rng.choice([16, 64, 256]))
    hop, bands = int(b.rng.integers(frame // 4, frame // 2 + 1)), int(b.rng.integers(1, 8))
    x = b.add(ops.LogMel(8000, frame, hop, bands, int(b.rng.integers(0, 16))), 0)
    for _ in range(b.rng.integers(1, 4)):
        x = b.relu(b.conv(x, 9, (1, 5), stride=(1, 2), padding=((0, 0), (2, 2))))
    whole = b.shape(x)[1:]
    b.dense(b.flatten(b.add(ops.Pool("average", whole, whole), x)), 4)
    return measured(b.program())


def usual_net(seed):
    """As people write them: a CNN, an MLP or a net for sound, by turns."""
    if seed % 4 == 3:
        return sound_net(seed)
    b = Builder(Signature((28, 28), "grey", pixels=True) if seed % 8 else Signature((40,)), seed)
    x = b.scale_pixels() if b.signature.pixels else b.affine(0, 40)

    def pick(*choices):
        return choices[b.rng.integers(len(choices))]

    def weights():
        return {"largest": pick(3, 20), "density": pick(0.1, 0.4), "row_steps": pick(False, True)}

    if b.signature.pixels and pick(False, True):
        x = b.add(ops.Pool("average", (2, 2), (2, 2)), x)
    margin = pick(0, 0, 1)
    for _ in range(pick(1, 2, 3) if seed % 4 else 0):
        if (side := pick(3, 5)) < b.shape(x)[1]:
            geometry = {"padding": ((margin * side // 2,) * 2,) * 2, "weights": weights()}
            x = b.relu(b.conv(x, int(b.rng.integers(4, 20)), (side, side), **geometry))
            x = pick(lambda x: x, lambda x: b.add(ops.Pool("max", (2, 2), (2, 2)), x))(x)
    if len(b.shape(x)) > 1:
        x = b.flatten(x)
        x = b.add(ops.Take(b.mask(b.shape(x)[0], min(b.shape(x)[0], 100))), x)
    for _ in range(pick(0, 1, 2)):
        x = b.relu(b.dense(x, int(b.rng.integers(8, 40)), **weights()))
    b.dense(x, 10, **weights())
    return measured(b.program())


def _after(b, x):
    def pick(*choices):
        return choices[b.rng.integers(len(choices))]

    def pair(low, high):
        return tuple(min(int(b.rng.integers(low, high + 1)), max(low, n - 1)) for n in shape[1:])

    def layer(outputs, **geometry):
        weights = {"largest": pick(1, 7, 127, 32767), "density": pick(0.1, 0.5, 1)}
        weights["row_steps"] = pick(False, True)
        if len(shape) == 1:
            return b.dense(x, outputs, **weights)
        return b.conv(x, outputs, geometry.pop("kernel", (1, 1)), weights=weights, **geometry)

    shape = b.shape(x)
    channels = shape[0]
    choices = [
        lambda: b.relu(layer(pick(3, 8))),
        lambda: b.add(pick(*ACTIVATIONS), x),
        lambda: b.affine(x, pick(1, channels)),
        lambda: b.relu(b.add(pick(ops.Add(), ops.Subtract()), x, layer(channels))),
        lambda: pick(
            lambda: b.add(ops.Concat(), b.relu(layer(2)), x),
            lambda: b.add(ops.Take(b.mask(channels, (channels + 1) // 2)), x),
            lambda: b.add(ops.Spread(b.mask(channels + 2, channels)), x),
            lambda: b.add(ops.GroupNorm(channels, 0.25), x),
        )(),
    ]
    if len(shape) == 1:
        return pick(*choices)()
    groups, kernel, whole = pick(1, channels), pair(1, 3), shape[1:]
    geometry = {"kernel": kernel, "stride": pair(1, 2), "groups": groups}
    padded = {**geometry, "padding": (pair(2, 3), pair(2, 3)), "dilation": pair(1, 2)}
    padding = pick((0, 0), (kernel[0] // 2, kernel[1] // 2))
    return pick(
        lambda: pick(*choices)(),
        lambda: pick(*choices)(),
        lambda: b.relu(layer(groups * pick(1, 3), **geometry)),
        lambda: layer(groups * pick(1, 2), **padded),
        lambda: b.add(ops.Pool("max", kernel, pair(1, 2), padding, pick(False, True)), x),
        lambda: pick(
            lambda: b.add(ops.Pool("average", kernel, pair(1, 2), padding, count_padding=True), x),
            lambda: b.add(ops.Subtract(), x, b.add(ops.Pool("average", whole, whole), x)),
            lambda: b.add(ops.Crop(tuple(range(n // 3, n, pick(1, 2)) for n in whole)), x),
        )(),
    )()


def branching_net(seed):
    """As from a model zoo: residual blocks, squeeze-and-excite, upsampling and a second output."""
    signal = seed % 3 == 2
    shapes = Signature((18, 14, 3), "channels_last", pixels=True), Signature((3, 1, 90))
    b = Builder(shapes[signal], seed)

    def pick(*choices):
        return choices[b.rng.integers(len(choices))]

    def pair(n, idle=1):
        return (idle if signal else n, n)

    def conv(x, outputs, side=3, stride=1, groups=1):
        weights = {"largest": pick(3, 7, 100, 300), "density": pick(0.3, 1, 1), "row_steps": True}
        padding = tuple((n, n) for n in pair(side // 2, 0))
        geometry = {"stride": pair(stride), "padding": padding, "groups": groups}
        return b.conv(x, outputs, pair(side), weights=weights, **geometry)

    def residual(x, n):
        y = conv(b.relu(conv(x, pick(n, 7))), kept := pick(n, n, n - 1))
        y = y if kept == n else b.add(ops.Spread(b.mask(n, kept)), y)
        return b.relu(b.add(ops.Add(), *pick((x, y), (y, x))))

    def excited(x, n):
        mean = b.add(ops.Pool("average", b.shape(x)[1:], b.shape(x)[1:]), x)
        gate = conv(b.relu(conv(mean, 3, 1)), n, 1)
        return b.add(ops.Multiply(), x, b.add(ops.Activation("sigmoid"), gate))

    def resampled(x, n):
        size = tuple(
            min(side * factor, 40) for side, factor in zip(b.shape(x)[1:], pair(2), strict=True)
        )
        margins = tuple((0, side) for side in pair(1, 0))
        resizes = (ops.Resize(mode, size) for mode in ("nearest", "linear"))
        return b.add(pick(*resizes, ops.Pad(pick("constant", "replicate"), margins)), x)

    blocks = [
        residual,
        lambda x, n: b.relu(b.add(ops.Subtract(), conv(x, 12, 1, 2), conv(x, 12, 3, 2))),
        lambda x, n: b.relu(conv(b.relu(conv(x, n, pick(3, 5), groups=n)), pick(8, 20), 1)),
        lambda x, n: b.add(ops.Pool("max", pair(2), pair(2), ceil_mode=True), conv(x, 16)),
    ]
    x = b.relu(conv(b.affine(0, 3) if signal else b.scale_pixels(), pick(6, 8, 16)))
    for depth in range(pick(1, 2, 3)):
        block = pick(*blocks, *[excited, resampled] * 2 * (depth > 0))
        x = block(x, b.shape(x)[0])
    if seed % 2:
        b.add(ops.Output(b.shape(y := conv(x, 2, 1))), y)
    x = b.flatten(b.add(ops.Pool("average", b.shape(x)[1:], b.shape(x)[1:]), x))
    b.dense(b.relu(b.dense(x, pick(16, 40), density=1)), 5, density=1)
    return measured(b.program())


def residual_net(seed):
    """Three stages of any widths, as a pruned ResNet has. In little RAM it takes many patches."""
    b = Builder(Signature((32, 32, 3), "channels_last", pixels=True), seed)
    weights = {"largest": 7, "density": b.rng.choice([0.6, 1]), "row_steps": True}

    def conv(x, outputs, side=3, stride=1):
        geometry = {"stride": (stride, stride), "padding": ((side // 2, side // 2),) * 2}
        return b.conv(x, int(outputs), (side, side), weights=weights, **geometry)

    x = b.relu(conv(b.scale_pixels(), b.rng.integers(6, 17)))
    for stage in range(3):
        inner, outer = b.rng.integers(6, 12, 2) * (1 + stage)
        y = b.relu(conv(x, inner, 3, 1 + bool(stage)))
        y, x = (conv(y, outer), conv(x, outer, 1, 2)) if stage else (conv(y, b.shape(x)[0]), x)
        x = b.relu(b.add(ops.Add(), x, y))
    b.dense(b.flatten(b.add(ops.Pool("average", (8, 8), (8, 8)), x)), 10)
    return measured(b.program())


def built(program, optimize="size", share=None):
    """With a limit on RAM of this share of what it would take."""
    program = program.optimized(optimize)
    most = share and int(share * Firmware(program).ram)
    return replace(program, build=program.build._replace(max_ram=most or 0))

"""Choosing how a plan runs: which layers in blocks, and which patch by patch. No choice changes
a bit of the outputs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import compress, product
from math import inf
from typing import NamedTuple

import numpy as np

from bcdl.export.integer import instructions, sizes
from bcdl.export.integer.blocks import Block
from bcdl.export.integer.layer import Layer
from bcdl.export.integer.layout import Layout, needs
from bcdl.export.integer.patches import chains, patched
from bcdl.export.integer.stencil import Stencil
from bcdl.export.integer.steps import Step
from bcdl.export.integer.stream import Streams
from bcdl.graph.build import Build

_EFFORTS = 16, 8, 4, 2  # rows in a block. With fewer, gathering takes longer than multiplying
_PATCHES = 2, 3, 4, 6, 8, 16
_CODE_BYTES = 3000  # roughly
_DOUBT = 1.25  # the factor by which the estimates of one layer's time may be off
_SUMS = 16  # in a sparse layer's tile, for each unit of effort

Cut = tuple[int, int]  # where the patched steps end, and the number of patches


def scheduled(steps: list[Step], build: Build) -> Layout:
    """The quickest that fits `max_ram`, or else the one that comes nearest."""
    streams, most = Streams(), build.max_ram or inf
    efforts = [*_EFFORTS * (build.optimize == "speed"), 0]
    laid = partial(Layout, streams=streams, optimize=build.optimize)
    way_at = cache(lambda effort: _quickened(steps, effort, streams))
    whole = best = laid(way_at(efforts[0]))
    stack = sizes.ram(whole) - whole.memory.size
    if sizes.ram(whole) <= most:
        return whole

    def pays(layout: Layout) -> bool:
        """Where flash is short too, it must save more than its code and tables cost."""
        before, after = (sizes.flash(each) - each.weight_bytes for each in (whole, layout))
        return not build.max_flash or after - before < sizes.ram(whole) - sizes.ram(layout)

    def fits(layout: Layout) -> bool:
        return sizes.ram(layout) <= most and pays(layout)

    tried = []
    for effort, cut in _in_order(efforts, chains(steps)):
        if not (way := patched(way_at(effort), *cut) if cut else way_at(effort)):
            continue
        tried.append((least := max(needs(way)), way))
        if least + stack <= most and fits(layout := laid(way)):
            if build.optimize == "size" or (effort and not cut):
                return layout
            # Each patch decodes again, and where one layer has no room for blocks, others may.
            sparse = (cut and patched(steps, *cut)) or steps
            size = layout.memory.size if effort else int(most) - 2 * stack
            other = laid(_quickened(sparse, effort or _EFFORTS[2], streams, size))
            dear = effort and sizes.flash(other) > max(build.max_flash or inf, sizes.flash(layout))
            return other if fits(other) and not dear else layout
    for least, way in sorted(tried, key=lambda each: each[0]):
        if least + stack >= sizes.ram(best):
            break
        layout = laid(way)
        best = layout if sizes.ram(layout) < sizes.ram(best) and pays(layout) else best
    return best


def _in_order(efforts: list[int], ends: list[int]) -> Iterator[tuple[int, Cut | None]]:
    """Patches take flash, so blocks are halved twice before there are any, and once with them."""
    yield from ((effort, None) for effort in efforts[1:3])
    cuts = sorted(product(ends, _PATCHES), key=lambda cut: cut[0] * (cut[1] - 1))
    yield from product(efforts[1:] or efforts, [None, *cuts])


class _Form(NamedTuple):
    """Of a layer, in all its patches."""

    steps: list[Layer]
    time: float  # on a Cortex-M4
    flash: float


def _quickened(steps: list[Step], effort: int, streams: Streams, size: int = 0) -> list[Step]:
    """Each layer in the form that takes the least of the whole's time and flash, added up as
    shares. `size` is that of the scratch, if it is known."""
    if not effort:
        return steps
    held = dict(zip(steps, np.array(needs(steps)) - [step.work for step in steps], strict=True))
    patches = defaultdict(list)
    for step in steps:
        if isinstance(step, Layer):
            patches[step.rescale].append(step)
    options = [
        (layers, _options(layers, effort, [(size or inf) - held[layer] for layer in layers]))
        for layers in patches.values()
    ]
    size = size or max(held[layer] + forms[-1][0].work for (layer, *_), forms in options)
    priced = [
        _priced(forms, int(size - max(map(held.__getitem__, layers))), streams)
        for layers, forms in options
    ]
    time = sum(min(form.time for form in forms) for forms in priced)
    flash = sum(min(form.flash for form in forms) for forms in priced) + _CODE_BYTES
    chosen: dict[Step, Step] = {}
    for (layers, _), forms in zip(options, priced, strict=True):
        best = min(forms, key=lambda form: form.time / time + form.flash / flash)
        chosen |= zip(layers, best.steps, strict=True)
    return [chosen.get(step, step) for step in steps]


def _options(layers: list[Layer], effort: int, rooms: list[float]) -> list[list[Layer]]:
    """The forms that fit each patch's room. The sparse one comes first."""
    forms = [[replace(layer, least_sums=_SUMS * effort) for layer in layers]]
    if all(map(Stencil.suits, layers)):
        forms.append([Stencil.of(layer, effort) for layer in layers])
    elif all(map(Block.suits, layers)):
        forms += [[Block.of(x, effort, plain) for x in layers] for plain in (False, True)]
    fit = [all(x.work <= room for x, room in zip(way, rooms, strict=True)) for way in forms]
    return [forms[0] if fit[0] else layers, *compress(forms[1:], fit[1:])]


def _priced(options: list[list[Layer]], room: int, streams: Streams) -> list[_Form]:
    """Those that slow neither core down."""
    forms, slowest = [], None
    for layers in options:
        times: Counter[str] = Counter()
        for layer in layers:
            times.update(instructions.of_step(layer, max(room, layer.work)))
        slowest, flash = slowest or times, len(streams.coded(layer).bits) / 8
        flash += layer.stored.nbytes if isinstance(layer, Block) else 0
        if all(times[core] <= _DOUBT * slowest[core] for core in times):
            forms.append(_Form(layers, times["cortex-m4"], flash))
    return forms

"""Choosing how a plan runs: which layers in blocks, and which patch by patch. No choice changes
a bit of the outputs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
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
from bcdl.graph.program import Build

_EFFORTS = 16, 8, 4, 2  # rows in a block. With fewer, gathering takes longer than multiplying
_PATCHES = 2, 3, 4, 6, 8, 16
_CODE_BYTES = 3000  # roughly
_DOUBT = 1.25  # the factor by which the estimates of one layer's time may be off
_SUMS = 16  # in a sparse layer's tile, for each unit of effort


def scheduled(steps: list[Step], build: Build) -> Layout:
    """The quickest that fits `max_ram`, or else the one that comes nearest."""
    streams = Streams()
    efforts = [*_EFFORTS * (build.optimize == "speed"), 0]
    way_at = cache(lambda effort: _quickened(steps, effort, streams) if effort else steps)
    whole = best = Layout(way_at(efforts[0]), streams, build.optimize)
    most = build.max_ram or inf
    stack = sizes.ram(whole) - whole.memory.size
    if sizes.ram(whole) <= most:
        return whole

    def pays(layout: Layout) -> bool:
        """Where flash is short too, it must save more than it costs."""
        saved = sizes.ram(whole) - sizes.ram(layout)
        return not build.max_flash or sizes.flash(layout) - sizes.flash(whole) < saved

    tried = []
    for way in _in_order([*map(way_at, efforts)]):
        tried.append((least := max(needs(way)), way))
        if least + stack <= most:
            layout = Layout(way, streams, build.optimize)
            if sizes.ram(layout) <= most and pays(layout):
                return layout
    for least, way in sorted(tried, key=lambda each: each[0]):
        if least + stack >= sizes.ram(best):
            break
        layout = Layout(way, streams, build.optimize)
        best = layout if sizes.ram(layout) < sizes.ram(best) and pays(layout) else best
    return best


def _in_order(ways: list[list[Step]]) -> Iterator[list[Step]]:
    """Patches take flash, so blocks are halved twice before there are any, and once with them."""
    yield from ways[1:3]
    cuts = [(end, count) for end in chains(ways[0]) for count in _PATCHES]
    for way in ways[1:] or ways:
        yield way
        yield from filter(None, (patched(way, *cut) for cut in sorted(cuts, key=_steps)))


def _steps(cut: tuple[int, int]) -> int:
    return cut[0] * (cut[1] - 1)


def _quickened(steps: list[Step], effort: int, streams: Streams) -> list[Step]:
    """Each in the form that takes the least of the whole's time and flash, added up as shares."""
    options = [_options(step, effort) for step in steps]
    held = np.array(needs(steps)) - [step.work for step in steps]
    rooms = max(held + [forms[-1].work for forms in options]) - held
    priced = [_priced(*each, streams) for each in zip(options, rooms.tolist(), strict=True)]
    time = sum(min(form.time for form in forms) for forms in priced)
    flash = sum(min(form.flash for form in forms) for forms in priced) + _CODE_BYTES
    return [min(forms, key=lambda x: x.time / time + x.flash / flash).step for forms in priced]


def _options(step: Step, effort: int) -> list[Step]:
    """The sparse form comes first."""
    if not isinstance(step, Layer):
        return [step]
    blocks = [Block.of(step, plain) for plain in (False, True)] if Block.suits(step) else []
    blocks = [Stencil.of(step)] if Stencil.suits(step) else blocks
    return [replace(step, least_sums=_SUMS * effort), *(replace(x, effort=effort) for x in blocks)]


class _Form(NamedTuple):
    step: Step
    time: float  # on a Cortex-M4
    flash: float


def _priced(options: list[Step], room: int, streams: Streams) -> list[_Form]:
    """Those that slow neither core down."""
    forms, slowest = [], None
    for form in options:
        times = instructions.of_step(form, max(room, form.work))
        slowest = slowest or times
        flash = len(streams.coded(form).bits) / 8 if isinstance(form, Layer) else 0
        flash += form.stored.nbytes if isinstance(form, Block) else 0
        if all(times[core] <= _DOUBT * slowest[core] for core in times):
            forms.append(_Form(form, times["cortex-m4"], flash))
    return forms

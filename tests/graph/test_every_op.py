"""Adding an op takes the steps that these tests look for."""

import inspect

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from programs import Builder, every_op, several_ports
from torch import nn

from bcdl.capture.lower import lower
from bcdl.codec import table
from bcdl.codec.coder import Decoder, Encoder
from bcdl.graph import ops, steps
from bcdl.graph.program import Signature
from bcdl.nets.listening import Listening


def descendants(kind):
    return {kind}.union(*map(descendants, kind.__subclasses__()))


# Every class in the package that has none below it: the others are families.
PACKAGE = {kind for kind in descendants(ops.Op) if kind.__module__.startswith(ops.__name__)}
KINDS = [kind for kind in PACKAGE if not PACKAGE & {*kind.__subclasses__()}]
every_kind = pytest.mark.parametrize("kind", sorted(KINDS, key=str), ids=lambda kind: kind.__name__)


class EveryOp(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.dense = nn.Conv2d(2, 4, 1), nn.Linear(3, 2)
        self.ear = Listening(nn.Flatten(), ops.LogMel(8000, 16, 8, 3, 0))

    def forward(self, image, settings):
        x = self.conv(image).relu()
        x = F.group_norm(x * x - x / (x + 1) + x, 2)
        x = F.interpolate(F.pad(x, (1, 1, 0, 0), "reflect")[:, 1:, 1:], scale_factor=2)
        x = F.pad(torch.cat([x, x], 2), (0, 0, 0, 0, 1, 0))
        x = F.adaptive_max_pool2d(F.avg_pool2d(F.channel_shuffle(x, 2), 2), 3).flatten(1)
        return torch.cat([x, self.ear(x)], 1), F.layer_norm(self.dense(settings), [2]).softmax(1)


@pytest.fixture(scope="module")
def captured():
    program = lower(EveryOp(), (torch.randn(2, 2, 3, 3), torch.randn(2, 3)))
    return {type(op) for op, _ in program.nodes}


@pytest.fixture(scope="module")
def built():
    return {type(op) for build in (every_op, several_ports) for op, _ in build().nodes}


@every_kind
def test_it_has_a_meaning_and_a_number(kind):
    assert not inspect.isabstract(kind)
    assert getattr(ops, kind.__name__) is kind
    assert kind in table.OPS


@every_kind
def test_it_is_in_the_programs_that_are_stored_shrunk_and_run_in_every_back_end(kind, built):
    assert kind in built


@every_kind
def test_capture_makes_it(kind, captured):
    assert kind in captured


@every_kind
def test_the_format_page_gives_its_number(kind, pytestconfig):
    page = (pytestconfig.rootpath / "docs/format.md").read_text("utf-8")
    assert f"| {table.OPS.index(kind)} | {kind.__name__} |" in page


RNG = np.random.default_rng(0)
ANY, ONES = RNG.normal(size=100), np.ones(100)
ON_GRID, EIGHTHS = steps.snap(RNG.lognormal(size=100)), RNG.integers(-40, 40, 100) / 8


@pytest.mark.parametrize(
    ("scale", "shift", "most"),
    [(ANY, ANY, 810), (ANY, 0 * ONES, 410), (ONES, ANY, 410), (ON_GRID, EIGHTHS, 200)],
    ids=["floats", "no shift", "no scale", "on the grid"],
)
def test_an_affine_pays_only_for_what_it_holds(scale, shift, most):
    b, coder = Builder(Signature((100,))), Encoder()
    b.add(ops.Affine(*np.float32([scale, shift])), 0)
    table.code(coder, b.program())
    ((op, _),) = table.code(Decoder(content := coder.finish())).nodes
    np.testing.assert_array_equal([op.scale, op.shift], np.float32([scale, shift]), strict=True)
    assert len(content) <= most

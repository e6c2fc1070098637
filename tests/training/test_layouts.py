"""With AVX2, a strided 1 x 1 convolution of few channels corrupts the heap if channels are last."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from bcdl.methods.products import conv2d

SCRIPT = """
import torch, bcdl
from torch import nn
from bcdl.capture.lower import lower
from bcdl.capture.module import ProgramModule
from bcdl.data.examples import Examples
from bcdl.graph.program import Signature
from bcdl.training.elbo import fit
from bcdl.training.recipe import Recipe

x, y = torch.randn(96, 3, 28, 28), torch.randint(2, (96,))
examples = Examples(x, y, torch.arange(96), Signature((3, 28, 28)))
for width in (1, 4, 7):
    body = nn.Conv2d(3, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, 8, 1, stride=2)
    net = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
    for layers in (None, ["0"]):
        model = bcdl.convert(net, "sparse_vd", layers=layers)
        list(fit(model, examples, examples, Recipe(epochs=2, batch_size=32)))
    whole, stem = (ProgramModule(lower(part, x)) for part in (net, net[:2]))
    for _ in range(5):
        whole(x[:32]).sum().backward()
        net[2:](stem(x[:32])).sum().backward()
"""


@pytest.mark.slow
def test_narrow_strided_layers_train_converted_or_not_and_from_a_file():
    environment = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", SCRIPT], env=environment, check=True, timeout=200)


@pytest.mark.parametrize("padding", [(0, 0), (1, 0), "valid"])
@pytest.mark.parametrize("stride", [(2, 2), (1, 3)])
def test_skipping_pixels_gives_what_the_stride_gives(stride, padding):
    given = [torch.randn(shape, requires_grad=True) for shape in [(2, 4, 7, 8), (6, 2, 1, 1), (6,)]]
    ours, theirs = (conv(*given, stride, padding, (2, 2), 2) for conv in (conv2d, F.conv2d))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), given) for y in (ours, theirs))
    )

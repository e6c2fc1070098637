"""A lowered program computes what torch computes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from modules import Apply, SideBySide, assert_lowers, kinds, norm, prelu
from programs import listed
from torch import nn
from torchvision import transforms

from bcdl.capture.lower import lower
from bcdl.capture.module import ProgramModule
from bcdl.errors import BcdlError
from bcdl.graph import interpreter, ops
from bcdl.graph.program import Signature
from bcdl.methods.convert import convert, noisy_layers

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def test_2d_layers_and_pools():
    cases = [
        nn.Conv2d(4, 5, (2, 5), stride=(2, 3), padding=(1, 2), dilation=(3, 1), bias=False),
        nn.Conv2d(4, 5, (2, 4), padding="same", dilation=(3, 1)),
        nn.Conv2d(4, 1, 3, padding="valid"),
        nn.Conv2d(4, 6, 3, groups=2),
        nn.Conv2d(4, 8, 3, groups=4, padding=1),
        norm(nn.BatchNorm2d, 4),
        norm(nn.BatchNorm2d, 4, affine=False, eps=0.1),
        prelu(4),
        nn.MaxPool2d(2),
        nn.MaxPool2d((3, 2), (2, 3), (1, 0), ceil_mode=True),
        nn.AvgPool2d(3, 2, 1),
        nn.AvgPool2d((2, 3), 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveAvgPool2d((4, None)),
        nn.AdaptiveMaxPool2d((2, 3)),
        lambda x: F.max_pool2d(x, [3]),
        lambda x: F.avg_pool2d(x, x.shape[2:]),
        lambda x: x.mean((2, 3)),
        lambda x: x.mean(3).mean(2),
        lambda x: x.mean(2, keepdim=True),
        lambda x: x.amax((-1, -2), keepdim=True),
    ]
    assert_lowers(SideBySide(nn.Conv2d(3, 4, 1), cases), 3, 11, 9)


def test_1d_layers_and_pools():
    cases = [
        nn.Conv1d(4, 5, 3, stride=2, padding=2, dilation=3, bias=False),
        nn.Conv1d(4, 6, 4, padding="same", groups=2),
        norm(nn.BatchNorm1d, 4),
        nn.MaxPool1d(3, 2, 1),
        nn.AvgPool1d(4, 3, 2, ceil_mode=True),
        nn.AdaptiveAvgPool1d(5),
        nn.AdaptiveMaxPool1d(1),
        lambda x: x.mean(-1),
        lambda x: x.max(2).values,
        lambda x: F.max_pool2d(x.unsqueeze(3), (2, 1)).squeeze(3),
    ]
    assert_lowers(SideBySide(nn.Conv1d(3, 4, 1), cases), 3, 13)


def test_activations():
    cases = [
        *(nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.3), nn.PReLU(), prelu(12), nn.ELU(0.7), nn.SELU()),
        *(nn.Sigmoid(), nn.Tanh(), nn.SiLU(), nn.GELU(), nn.GELU("tanh"), nn.Mish()),
        *(nn.Hardsigmoid(), nn.Hardswish(), nn.Hardtanh(-2, 0.5), nn.Softplus()),
        *(nn.ReLU(True), nn.ReLU6(True), nn.SiLU(True), nn.Hardswish(True), nn.SELU(True)),
        *(nn.Softmax(1), nn.LogSoftmax(-1), nn.Identity(), nn.Dropout(), nn.AlphaDropout()),
        lambda x: x.clamp(min=0.5),
        lambda x: x.clamp(-1, 2),
    ]
    assert_lowers(SideBySide(nn.Linear(5, 12), cases), 5)


def test_reshapes_and_arithmetic():
    mean = torch.randn(4, 1, 1, dtype=torch.float64)

    def in_place(x):
        y = x.tanh()
        y += x
        y.relu_()
        return y

    cases = [
        in_place,
        nn.Dropout2d(),
        lambda x: x.view(x.size(0), -1).relu(),
        lambda x: F.max_pool2d(x.reshape(-1, 2, 10, 6), 2),
        lambda x: x.flatten(2).unflatten(2, (6, 5)).contiguous().mean((2, 3)),
        lambda x: x.mean((2, 3), keepdim=True).squeeze(),
        lambda x: x[:, None] if x.dim() == 4 else x,
        lambda x: (x - mean) / mean.exp(),
        lambda x: 0.1 * x / 255 + 2,
        lambda x: 1 - x,
        lambda x: -x,
        lambda x: mean - x,
        lambda x: sum([x, x.relu(), x]),
        lambda x: torch.cat([x, x.relu(), x], -3),
        lambda x: torch.concat([x], 1),
    ]
    assert_lowers(SideBySide(nn.Conv2d(3, 4, 1), cases), 3, 5, 6)


def test_batch_norm_folds_into_the_layer_before_it():
    net = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, bias=False), norm(nn.BatchNorm2d, 4), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(16, 5), norm(nn.BatchNorm1d, 5)),
    )
    net[1].weight.data[0] = 0
    assert ops.Affine not in kinds(assert_lowers(net, 2, 4, 4))


def test_batch_norm_does_not_fold_into_a_layer_that_another_branch_reads():
    assert_lowers(SideBySide(nn.Linear(3, 4), [norm(nn.BatchNorm1d, 4), nn.ReLU()]), 3)


@pytest.mark.parametrize("padding", [0, 1])
def test_pixel_scaling_is_part_of_the_program(padding):
    net = nn.Conv2d(3, 4, 3, padding=padding)
    images = torch.randint(256, (2, 5, 6, 3)).float()
    x = images.movedim(-1, 1) / 127.5 - 1
    program = lower(net, x, Signature((5, 6, 3), "channels_last", pixels=True))
    actual = interpreter.predict(program, images.numpy())
    np.testing.assert_allclose(actual, net(x).detach(), atol=1e-5)


def test_a_shared_layer_keeps_the_name_that_its_posterior_has():
    shared = nn.Linear(3, 3)
    net = nn.Sequential(nn.Sequential(shared, nn.Tanh()), shared, nn.Linear(3, 2))
    model = convert(net.double(), "bayes_compression")
    names = [layer.origin.name for layer in assert_lowers(model, 3).layers.values()]
    assert names == ["0.0", "0.0", "2"]
    assert list(noisy_layers(model)) == ["0.0", "2"]


def test_arithmetic_that_broadcasts():
    row, plane = torch.randn(6, dtype=torch.float64), torch.randn(4, 1, 6, dtype=torch.float64)
    cases = [
        lambda x: x * x.sigmoid(),
        lambda x: x.mean((2, 3), keepdim=True).tanh() * x,
        lambda x: x * x.amax((2, 3))[..., None, None].expand_as(x),
        lambda x: x - x.mean(1, keepdim=True),
        lambda x: x.mean(2, keepdim=True) + x.sum(3, keepdim=True),
        lambda x: x / (x**2 + 1),
        lambda x: 3 / x.sigmoid(),
        lambda x: x * row + plane,
        lambda x: x.mean(3, keepdim=True) * row,
        lambda x: x.permute(0, 2, 3, 1) * row[:4] + x.relu().permute(0, 2, 3, 1),
        lambda x: x[..., :5] + x[..., :5].transpose(2, 3),
        lambda x: (x.view(-1, 2, 2, 5, 6) * x.mean((2, 3)).view(-1, 2, 2, 1, 1)).sum(1),
        lambda x: x.softmax(-1) + x.log_softmax(2),
    ]
    assert_lowers(SideBySide(nn.Conv2d(3, 4, 1), cases), 3, 5, 6)


def test_padding_and_upsampling():
    def resize(**options):
        return lambda x: F.interpolate(x, **options)

    def in_1d(case):
        return nn.Sequential(nn.Flatten(2), case if isinstance(case, nn.Module) else Apply(case))

    modes = ("reflect", "replicate", "circular")
    cases = [
        *(nn.Conv2d(4, 2, 3, padding=(1, 2), padding_mode=mode) for mode in modes),
        *(in_1d(nn.Conv1d(4, 2, 3, padding=2, padding_mode=mode)) for mode in modes),
        *(nn.ReflectionPad2d((4, 0, 1, 2)), nn.ConstantPad2d((1, -2, 0, 3), -0.5)),
        lambda x: F.max_pool2d(F.pad(x, (0, 1, 1, 0), value=-torch.inf), 2),
        lambda x: F.pad(x, (0, 0, 0, 0, 1, 2)),
        lambda x: F.pad(x, (1, 0, 0, 1, 1, 2), value=2.0),
        *(nn.Upsample(scale_factor=2), nn.UpsamplingBilinear2d((7, 4))),
        *(nn.PixelShuffle(2), nn.Sequential(nn.ZeroPad2d((0, 0, 1, 0)), nn.PixelUnshuffle(2))),
        *(resize(size=(13, 4), mode=mode) for mode in ("nearest", "nearest-exact", "bilinear")),
        *(resize(scale_factor=(0.5, 1.25), mode=mode) for mode in ("nearest", "bilinear")),
        in_1d(resize(scale_factor=3, mode="linear")),
        in_1d(resize(size=7, mode="linear", align_corners=True)),
        in_1d(resize(size=44)),
    ]
    assert_lowers(SideBySide(nn.Conv2d(3, 4, 1), cases), 3, 5, 6, atol=1e-6)  # float32 shares


def test_norms_slices_and_permutations():
    def last(module):
        return nn.Sequential(Apply(lambda x: x.permute(0, 2, 3, 1)), module)

    cases = [
        *(norm(nn.GroupNorm, 2, num_channels=4), nn.InstanceNorm2d(4)),
        norm(nn.InstanceNorm2d, 4, affine=True, track_running_stats=True),
        nn.Sequential(nn.Flatten(2), norm(nn.InstanceNorm1d, 4, affine=True)),
        *(norm(nn.LayerNorm, shape) for shape in ([4, 5, 6], [5, 6], 6)),
        *(last(norm(nn.LayerNorm, 4, bias=False)), last(norm(nn.LayerNorm, [5, 6, 4]))),
        nn.Sequential(nn.Flatten(), nn.LayerNorm(120, elementwise_affine=False)),
        *(nn.Linear(6, 3), last(nn.Linear(4, 3)), last(nn.Conv2d(5, 2, 3)), nn.ChannelShuffle(2)),
        lambda x: x[:, 1::2, -4:, 1:5:3],
        lambda x: x[:, 2] - x[:, :, 0, :5].mean(1)[..., None],
        lambda x: torch.cat(x.chunk(3, 3)[::-2], 2),
        lambda x: torch.cat(x.split([1, 3], 1)[::-1], 1),
        lambda x: torch.cat([x, x[..., :2].relu()], -1),
        lambda x: torch.stack(x.unbind(1)[1:], 2),
        lambda x: x.view(-1, 2, 2, 5, 6)[:, :, 1, 2:],
        lambda x: x.view(-1, 2, 2, 5, 6).transpose(1, 2).contiguous().view(-1, 4, 5, 6),
    ]
    assert_lowers(SideBySide(nn.Conv2d(3, 4, 1), cases), 3, 5, 6)


def test_zero_padding_folds_into_the_convolution():
    net = nn.Sequential(nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(2, 3, 3, 2, padding=(0, 1)))
    assert kinds(assert_lowers(net, 2, 6, 5)) == [ops.Conv]


@pytest.mark.parametrize(
    ("offset", "rows", "folds"), [(101_325, 1, False), (101_325, 0, False), (20, 1, True)]
)
def test_only_a_small_offset_folds_into_the_first_layer(offset, rows, folds):
    net = nn.Sequential(Apply(lambda x: x - offset), nn.Linear(8, 3))
    example = rows * (offset + 50 * torch.randn(1, 8))
    assert kinds(lower(net, example)) == [ops.Affine] * (not folds) + [ops.Dense]


def test_a_standardisation_is_one_op_that_lies_on_the_grid():
    scale, shift = torch.tensor([1.375, 0.109375, 52]), torch.tensor([-810.125, 0.375, 3])
    net = nn.Sequential(Apply(lambda x: (x + shift / scale) / (1 / scale)), nn.Linear(3, 2))
    (affine, _), _ = lower(net, torch.randn(1, 3)).nodes
    assert (affine.scale.tolist(), affine.shift.tolist()) == (scale.tolist(), shift.tolist())


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gate = nn.Conv2d(2, 3, 3), nn.Linear(4, 3)

    def forward(self, image, settings, gain, squash=False):
        mask = self.conv(image) * (self.gate(settings) * gain[:, None])[..., None, None]
        summary = mask.mean((2, 3))
        return {"mask": mask, "rest": (summary.sigmoid() if squash else summary, settings)}


@torch.no_grad()
def test_several_inputs_and_outputs():
    net, gain, image, settings = (
        Keywords(),
        torch.randn(5),
        torch.randn(5, 2, 4, 6),
        torch.randn(5, 4),
    )
    given = {"settings": settings, "squash": True, "gain": gain, "image": image}
    program = lower(net, given)
    assert program.keywords == ("settings", "gain", "image")
    assert program.input_shapes == ((4,), (), (2, 4, 6))
    assert program.output_shapes == ((3, 2, 4), (3,), (4,))
    result, module = net(**given), ProgramModule(program)
    arrays = interpreter.predict(program, settings.numpy(), gain.numpy(), image.numpy())
    for outputs in (arrays, module(settings, gain, image), module(**given)):
        for actual, expected in zip(
            listed(outputs), (result["mask"], *result["rest"]), strict=True
        ):
            np.testing.assert_allclose(actual, expected, atol=1e-5)
    for wrong, message in [
        ((settings, gain), "takes 3 inputs, not 2"),
        ((settings, gain[:2], image), "batch sizes"),
        ((settings, gain, image.repeat(1, 1, 2, 2)), r"shape \(N, 2, 4, 6\) as input 3"),
    ]:
        with pytest.raises(BcdlError, match=message):
            module(*wrong)


def test_the_torch_module_refuses_a_larger_image():
    module = ProgramModule(lower(nn.Conv2d(1, 2, 3), torch.zeros(1, 1, 4, 4)))
    assert module(torch.zeros(3, 16)).shape == (3, 2, 2, 2)
    with pytest.raises(BcdlError, match=r"shape \(N, 1, 4, 4\), not \(1, 1, 8, 8\)"):
        module(torch.zeros(1, 1, 8, 8))


@pytest.mark.parametrize(
    ("first", "last", "dtype"),
    [
        (transforms.Normalize([0.4, 0.5], [0.2, 0.3]), nn.Flatten(), torch.float32),
        (nn.Identity(), Apply(lambda x: x.view(1, -1)), torch.float32),
        (nn.Identity(), nn.Flatten(), torch.bfloat16),
        (nn.Identity(), nn.Flatten(), torch.float16),
    ],
    ids=["normalize", "one at a time", "bfloat16", "float16"],
)
@torch.no_grad()
def test_models_as_people_write_them(first, last, dtype):
    net = nn.Sequential(first, nn.Conv2d(2, 3, 3), last, nn.Linear(12, 2)).to(dtype)
    x = torch.rand(5, 2, 4, 4)
    actual = interpreter.predict(lower(net, x[:1].to(dtype)), x.numpy())
    assert net[1].weight.dtype == dtype
    np.testing.assert_allclose(actual, torch.cat(list(map(net.float(), x.split(1)))), atol=1e-5)


def test_the_last_step_is_seen_through_reshapes():
    def ending(*last):
        program = lower(
            nn.Sequential(nn.Conv2d(1, 2, 1), *last, nn.Flatten()), torch.ones(1, 1, 2, 2)
        )
        return program.ends_in_softmax, program.ends_in_sigmoid

    assert ending(nn.Softmax(1)) == (True, False)
    assert ending(nn.Sigmoid()) == (False, True)
    assert ending(nn.Sigmoid(), nn.ReLU()) == (False, False)

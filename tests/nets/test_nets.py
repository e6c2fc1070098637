import sys
from functools import partial

import pytest
import torch
from safetensors.torch import save_model
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from bcdl.errors import BcdlError
from bcdl.nets import custom, zoo
from bcdl.nets.conv1d import conv1d
from bcdl.nets.convnet import convnet
from bcdl.nets.lenet import LeNet5, LeNet300
from bcdl.nets.mlp import MLP
from bcdl.nets.resnet import ResNet
from bcdl.nets.separable import separable
from bcdl.nets.shapes import check_fits
from bcdl.nets.vgg import vgg
from bcdl.nets.weights import load_weights

MNIST = (1, 28, 28)
thin_vgg = partial(vgg, widths=(2, 3, 4, 5, 6))


@pytest.mark.parametrize(("make", "size"), [(LeNet300, 1_066_440), (LeNet5, 1_724_320)])
def test_the_lenets_have_their_published_sizes(make, size):
    assert sum(p.nbytes for p in make(MNIST, 10).parameters()) == size


def test_vgg_has_the_papers_layers():
    with torch.device("meta"):
        net = vgg((3, 32, 32), 10)
    widths = [len(m.weight) for m in net if isinstance(m, nn.Conv2d | nn.Linear)]
    assert widths == [64] * 2 + [128] * 2 + [256] * 3 + [512] * 7 + [10]


def test_resnet_is_cheap():
    with FlopCounterMode(display=False) as counter:
        ResNet(MNIST, 10)(torch.zeros(1, *MNIST))
    assert 2e6 < counter.get_total_flops() / 2 < 3e6


@pytest.mark.parametrize("reduce", [1, 2])
def test_convnet_names_the_smallest_image_that_it_takes(reduce):
    side = 14 * reduce
    assert convnet((1, side, 45), 3, reduce=reduce)(torch.randn(2, 1, side, 45)).shape == (2, 3)
    with pytest.raises(BcdlError, match=f"at least {side}x{side}"):
        convnet((1, side - 1, 45), 3, reduce=reduce)


@pytest.mark.parametrize("make", [LeNet300, LeNet5, ResNet, thin_vgg, convnet, separable])
@pytest.mark.parametrize("shape", [MNIST, (3, 16, 45), (2, 70, 33)])
def test_nets_adapt_to_the_data(make, shape):
    x = torch.randn(2, *shape).to(memory_format=torch.channels_last)
    assert make(shape, 7)(x).shape == (2, 7)


@pytest.mark.parametrize(
    ("make", "shape"), [(LeNet300, (5,)), (ResNet, (1, 1, 3)), (thin_vgg, (1, 5, 2))]
)
def test_nets_take_small_examples(make, shape):
    assert make(shape, 3)(torch.randn(2, *shape)).shape == (2, 3)


@pytest.mark.parametrize(
    ("make", "shape", "message"),
    [
        *[(make, (30,), "net=lenet300") for make in (LeNet5, ResNet, vgg, zoo.build)],
        (partial(separable, blocks=[1]), MNIST, "each of the 3 widths"),
        (LeNet5, (1, 15, 28), "at least 16x16"),
        (partial(LeNet300, hidden=[0]), MNIST, "net.hidden"),
        (partial(ResNet, widths=[4, 0, 4]), MNIST, "net.widths"),
        (partial(zoo.build, name="resnet_18"), MNIST, "Did you mean resnet18"),
        (partial(zoo.build, name="squeezenet1_1"), (3, 4, 4), "data.size"),
    ],
)
def test_a_net_that_does_not_fit_says_why(make, shape, message):
    with pytest.raises(BcdlError, match=message):
        make(shape, 10)


@pytest.mark.parametrize(("name", "shape"), [("resnet18", MNIST), ("mobilenet_v2", (3, 32, 32))])
def test_torchvision_nets_adapt(name, shape):
    net = zoo.build(shape, 7, name)
    assert net.training
    assert net(torch.randn(2, *shape)).shape == (2, 7)


SOURCE = """\
from torch import nn
from neighbour_of_mine import WIDTH

class Fixed(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(WIDTH, 3))

def both(classes, shape): return nn.Sequential(nn.Flatten(), nn.Linear(shape[0] * 4, classes))
def lazy(num_classes=1000): return nn.Sequential(nn.Flatten(), nn.LazyLinear(num_classes))
def needy(depth): return Fixed()
def forgetful(): Fixed()
def broken(): return 1 / 0
def narrow(): return nn.Linear(5, 3)
def wide(): return nn.Sequential(nn.Flatten(), nn.Linear(WIDTH, 10))
instance = Fixed()
"""


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "my nets: v2"
    folder.mkdir()
    (folder / "neighbour_of_mine.py").write_text("WIDTH = 8")
    (folder / "random.py").write_text(SOURCE, encoding="utf-8-sig")
    (folder / "typo.py").write_text("\ndef f(:")
    return folder


@pytest.mark.parametrize("name", ["Fixed", "both", "lazy"])
def test_a_factory_gets_what_it_asks_for(source, name):
    path = list(sys.path)
    net = custom.build((2, 4), 3, f"{source}/random.py:{name}")
    assert net[1].weight.shape == (3, 8)
    assert sys.path == path
    assert hasattr(sys.modules["random"], "shuffle")


@pytest.mark.parametrize(
    ("tail", "message"),
    [
        ("random.py", "FILE.py:NAME"),
        ("absent.py:Net", "no file"),
        ("typo.py:f", "SyntaxError.*line 2"),
        ("random.py:fixed", "Did you mean Fixed"),
        ("random.py:needy", "'depth'"),
        ("random.py:forgetful", "returned NoneType"),
        ("random.py:broken", "line 12 of random.py. ZeroDivisionError"),
        ("random.py:narrow", r"fails on a batch of the data's shape, \(2, 2, 4\)"),
        ("random.py:wide", r"3 outputs.*returns \(2, 10\)"),
        ("random.py:instance", "a net already"),
    ],
)
def test_a_bad_source_is_explained(source, tail, message):
    with pytest.raises(BcdlError, match=message):
        custom.build((2, 4), 3, f"{source}/{tail}")


def small(width=4):
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width))


@pytest.mark.parametrize(
    "pack",
    [
        lambda net: net.state_dict(),
        lambda net: {"epoch": 3, "model_state_dict": net.state_dict(), "optimizer": {}},
        lambda net: {"state_dict": net.state_dict(prefix="model.")},
        lambda net: net.state_dict(prefix="_orig_mod.module."),
        lambda net: {k: v.double() for k, v in net.state_dict().items() if "tracked" not in k},
    ],
)
def test_weights_load_as_people_save_them(tmp_path, pack):
    trained, net, x = small(), small(), torch.randn(5, 3)
    trained(x)
    torch.save(pack(trained), tmp_path / "w.pt")
    load_weights(net, tmp_path / "w.pt")
    assert torch.equal(net.eval()(x), trained.eval()(x))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (small(), "whole model"),
        ([1, 2], "no state dict"),
        (nn.Linear(3, 4).state_dict(), "file lacks: 0.weight.*net lacks: weight, bias"),
        (small(5).state_dict(), r"0.weight has the shape \(5, 3\)"),
        (small().state_dict() | {"0.bias": torch.full((4,), torch.nan)}, "0.bias .* NaN"),
    ],
)
def test_wrong_weights_are_explained(tmp_path, content, message):
    torch.save(content, tmp_path / "w.pt")
    with pytest.raises(BcdlError, match=message):
        load_weights(small(), tmp_path / "w.pt")


def tied():
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    net[1].weight = net[0].weight
    net.register_buffer("mask", torch.full((2, 2), -torch.inf).triu(1))
    return net


def test_safetensors_load_in_half_precision_with_tied_weights_saved_once(tmp_path):
    trained, net = tied().bfloat16(), tied()
    save_model(trained, tmp_path / "w.safetensors")
    load_weights(net, tmp_path / "w.safetensors")
    torch.testing.assert_close(net.state_dict(), trained.float().state_dict(), rtol=0, atol=0)


def test_the_net_is_found_among_what_else_a_checkpoint_holds(tmp_path):
    trained, net, path = small(), small(), tmp_path / "last.ckpt"
    state = trained.state_dict(prefix="model.module.") | small().state_dict(prefix="model_ema.")
    torch.save({"state_dict": state | {"criterion.weight": torch.ones(4)}, "epoch": 1}, path)
    assert load_weights(net, path) == "state_dict.model.module"
    assert torch.equal(net[0].weight, trained[0].weight)
    torch.save({"student": small().state_dict(), "teacher": small().state_dict()}, path)
    with pytest.raises(BcdlError, match=r"more than once.*student.*teacher"):
        load_weights(net, path)
    torch.save(nn.Sequential(*small(), nn.Linear(4, 2)).state_dict(prefix="model."), path)
    with pytest.raises(BcdlError, match=r"net lacks: 2\.weight"):
        load_weights(net, path)


@pytest.mark.parametrize(
    ("make", "shape", "layers"),
    [
        (partial(MLP, hidden=[]), (5,), 1),
        (partial(LeNet300, hidden=[16]), MNIST, 2),
        (partial(ResNet, widths=[4]), MNIST, 4),
        (partial(vgg, widths=[2, 3]), MNIST, 6),
        (conv1d, (128,), 4),
        (partial(conv1d, widths=[2] * 6, remove="mean"), (3, 9), 7),
    ],
)
def test_nets_have_any_depth(make, shape, layers):
    net = make(shape, 3)
    assert net(torch.randn(2, *shape)).shape == (2, 3)
    assert sum(p.ndim > 1 for p in net.parameters()) == layers


def test_conv1d_ignores_a_signals_level_and_gain_unless_told():
    x = torch.randn(2, 32)
    net, raw = conv1d((32,), 3).eval(), conv1d((32,), 3, remove=None).eval()
    torch.testing.assert_close(net(3 * x + 5), net(x), atol=1e-4, rtol=0)
    assert not torch.allclose(raw(3 * x + 5), raw(x), atol=1e-3)


def test_a_net_may_return_one_number_an_example_among_other_things():
    class Net(nn.Module):
        def forward(self, x):
            return {"logits": x.sum(1), "hidden": x}

    check_fits("Net", Net(), (4,), 1)
    with pytest.raises(BcdlError, match="task=binary"):
        check_fits("Net", Net(), (4,), 2)


def test_a_vision_transformer_takes_the_datas_size():
    with torch.device("meta"):
        assert zoo.build((1, 64, 64), 3, "vit_b_32").image_size == 64
    with pytest.raises(BcdlError, match=r"28x28 pixels.*patch size.*data\.size"):
        zoo.build(MNIST, 3, "vit_b_16")

"""Takes torchvision's classifiers, and ten of timm's, to a file and back, and compares outputs.

    python scripts/zoo.py              # the smallest net of each family
    python scripts/zoo.py --all        # all of torchvision's
    python scripts/zoo.py resnet18 timm/ghostnet_050

Nothing is downloaded: the weights are random. It prints a table, and fails if any net does.
"""

import argparse
import sys
import tempfile
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

import bcdl

FAMILIES = """alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet
inception_v3 mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_x_400mf regnet_y_400mf resnet18
resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1 vgg11 wide_resnet50_2 maxvit_t swin_t swin_v2_t
vit_b_32""".split()  # noqa: SIM905
TIMM = """convnext_atto ecaresnet26t ghostnet_050 lcnet_035 mixnet_s mobilenetv4_conv_small_050
poolformer_s12 repvgg_a0 resnest14d tf_efficientnet_lite0""".split()  # noqa: SIM905
WITH_ATTENTION = ("maxvit", "swin", "vit")
EXAMPLES = 4
TOLERANCE = 0.05  # an answer that ignores the input scores 1 or more


def build(name: str) -> nn.Module:
    if name.startswith("timm/"):
        return import_module("timm").create_model(name.removeprefix("timm/"))
    slow_start = name in ("googlenet", "inception_v3")
    return torchvision.models.get_model(name, **({"init_weights": False} if slow_start else {}))


def images(count: int, side: int) -> Tensor:
    """Smooth, so that they still differ after pooling."""
    return F.interpolate(torch.randn(count, 3, 4, 4), side, mode="bilinear")


@torch.no_grad()
def enliven(net: nn.Module, side: int) -> nn.Module:
    """A fresh net hides faults: whole branches start at zero, and every norm as the identity."""
    for parameter in net.parameters():
        if sum(length > 1 for length in parameter.shape) > 1:
            if not parameter.any():
                parameter.normal_(std=0.02)
        elif parameter.min() == parameter.max():
            parameter.add_(0.2 * torch.rand_like(parameter))
    for module in net.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
        module.training = isinstance(module, nn.BatchNorm2d)
    net(images(2 * EXAMPLES, side))
    return net.eval()


@torch.no_grad()
def round_trip(name: str, path: Path) -> tuple[list[str], float]:
    """The net's row, and the file's error as a share of how much the outputs vary."""
    torch.manual_seed(0)
    side = 299 if name == "inception_v3" else 224
    net, x = enliven(build(name), side), images(EXAMPLES, side)
    expected, parameters = net(x), sum(parameter.numel() for parameter in net.parameters())
    if name.startswith(WITH_ATTENTION):
        bcdl.compress(net, x[:1], weights_only=True, bits=16).save(path)
        kind, actual = "weights", bcdl.load(path).load_into(build(name)).eval()(x)
    else:
        bcdl.compress(net, x[:1], bits=16).save(path)
        kind, actual = "graph", torch.tensor(bcdl.load(path).predict(x.numpy()))
    error = float((actual - expected).norm() / (expected - expected.mean(0)).norm())
    return [kind, f"{parameters:,}", f"{path.stat().st_size:,}", f"{error:.2%}"], error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="of torchvision's nets, or timm/NAME")
    parser.add_argument("--all", action="store_true", help="every torchvision classifier")
    arguments = parser.parse_args()
    names = torchvision.models.list_models(torchvision.models) if arguments.all else FAMILIES
    names = arguments.names or names + [f"timm/{name}" for name in TIMM if find_spec("timm")]
    warnings.filterwarnings("ignore", "Unchecked")  # this script is the check
    failed = []
    print("| Net | File | Parameters | Bytes | Difference |\n|---|---|--:|--:|--:|")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                row, error = round_trip(name, Path(folder, "model.bcdl"))
            except bcdl.BcdlError as refusal:
                row, error = [str(refusal), "", "", ""], torch.inf
        print(f"| `{name}` | {' | '.join(row)} |", flush=True)
        if not error < TOLERANCE:
            failed.append(name)
    if failed:
        sys.exit(f"Refused, or off by more than {TOLERANCE:.0%}: {', '.join(failed)}")


if __name__ == "__main__":
    main()

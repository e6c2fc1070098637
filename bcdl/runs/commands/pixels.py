"""How pixels are scaled on their way to a net, and whether trained weights agree with that."""

from dataclasses import replace

import numpy as np
from torch import nn

from bcdl.data.dataset import Dataset
from bcdl.errors import require
from bcdl.runs.config.schema import Pixels
from bcdl.training.metrics import evaluate

USUAL = Pixels(mean=0.5, std=0.5)  # -1..1
_IMAGENET = Pixels(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
_SAMPLE = 2000  # training examples that scalings are tried on
_CLEARLY_LOWER = 0.9  # an error, as a share of another


def scaled(dataset: Dataset, pixels: Pixels | None) -> Dataset:
    if pixels is None:
        return dataset
    signature = dataset.signature
    require(
        signature.pixels,
        "The pixels keys scale values from 0 to 255, and this data reaches the net as it is "
        "stored. Leave them out, or if it does hold such values, add data.pixels=true.",
    )
    channels = signature.net_shape[0] if len(signature.net_shape) > 1 else 1
    require(
        {np.size(pixels.mean), np.size(pixels.std)} <= {1, channels},
        f"pixels.mean and pixels.std take one number, or one for each of the {channels} channels.",
    )
    pairs = zip(*np.broadcast_arrays(np.ravel(pixels.mean), pixels.std), strict=True)
    scaling = tuple((float(1 / pixels.scale / std), float(-mean / std)) for mean, std in pairs)
    return dataset.with_splits(signature=replace(signature, scaling=scaling))


def as_typed(pixels: Pixels | None) -> str:
    given = {k: v for k, v in vars(pixels or USUAL).items() if v != getattr(Pixels, k)}
    words = (f"pixels.{k}={v}".replace(" ", "") for k, v in (given or {"scale": 255}).items())
    return " ".join(f"'{word}'" if "[" in word else word for word in words)


def confirm_usual_scaling(net: nn.Module, dataset: Dataset) -> None:
    """Weights do not say how their inputs were scaled. Unless they work, and work no better with
    another common scaling than with -1..1, the user is asked."""
    question = (
        "How were pixels scaled when the weights of init were trained? The net gets "
        "(pixel / pixels.scale - pixels.mean) / pixels.std. Add the keys that say so, such as:"
    )
    sample = replace(dataset, train=dataset.train.at_most(_SAMPLE))
    x = scaled(sample, Pixels()).train.batch(slice(256))[0].cpu().double().numpy()
    x = x.reshape(len(x), x.shape[1] if x.ndim > 2 else 1, -1)
    mean, std = (np.round(v, 3).squeeze().tolist() for v in (x.mean((0, 2)), x.std((0, 2)) + 1e-3))
    choices = {
        "-1 to 1": USUAL,
        "0 to 1, as from ToTensor": Pixels(),
        "0 to 255": Pixels(scale=1),
        "this data's mean and deviation": Pixels(mean=mean, std=std),
        **({"ImageNet's mean and deviation": _IMAGENET} if x.shape[1] == 3 else {}),
    }
    lines = [f"\n  {as_typed(pixels)}  for {name}" for name, pixels in choices.items()]
    require(dataset.labelled, question + "".join(lines))
    net = net.to(dataset.train.device)
    usual, *_ = scores = [
        evaluate(net, scaled(sample, pixels).train, dataset.task) for pixels in choices.values()
    ]
    net.cpu()
    beaten = any(each.error < _CLEARLY_LOWER * usual.error for each in scores)
    errors = (f"{line}: {each.error:.1f}% error" for line, each in zip(lines, scores, strict=True))
    require(not (beaten or usual.at_chance), question + "".join(errors))
    print(
        f"Pixels: -1 to 1, where the weights have {usual.error:.1f}% training error and no other "
        "common scaling does better. The pixels keys state another."
    )

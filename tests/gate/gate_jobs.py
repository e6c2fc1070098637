"""Small fixed jobs on MNIST, whose results the quality gate holds.

The nets' weights are stored, so that only compression is measured. Run this file to print the
results as they are now, or with `train` to make the weights of a net that has none.
"""

import sys
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

import bcdl

TRAIN, VAL, SCORED = slice(0, 6000), slice(50_000, 52_000), slice(52_000, 60_000)


def dense():
    return bcdl.convert(
        nn.Sequential(nn.Flatten(), nn.Linear(196, 40), nn.ReLU(), nn.Linear(40, 10))
    )


def cnn():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()

    pool = nn.MaxPool2d(2)
    layers = *block(1, 12), pool, *block(12, 24), pool, *block(24, 24)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(216, 10))


class Transformer(nn.Module):
    """Each square of 3 x 3 pixels, in black and white, is a token."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(512, 32), nn.Embedding(16, 32)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.norm, self.head = nn.LayerNorm(32), nn.Linear(32, 10)

    def forward(self, images):
        squares = F.unfold((images[..., 1:13, 1:13] > 0.3).float(), 3, stride=3).mT
        x = self.tokens((squares @ 2.0 ** torch.arange(9)).long())
        x = x + self.positions(torch.arange(16))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x.mean(1)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


@cache
def mnist():
    """The training images at half their side. The test images are not read."""
    with np.load(Path(bcdl.__file__).parent / "data" / "mnist.npz") as held:
        x, y = torch.from_numpy(held["x_train"]), torch.from_numpy(held["y_train"]).long()
    return F.avg_pool2d(x[:, None] / 255, 2), y


def split(rows):
    return tuple(tensor[rows] for tensor in mnist())


def weights_of(build):
    return Path(__file__).with_name(f"{build.__name__.lower()}.safetensors")


def trained(build):
    net = build()
    net.load_state_dict(load_file(weights_of(build)))
    return net.eval()


def labelled(epochs, **tune):
    tuning = bcdl.Tuning(epochs=epochs, **tune)
    return {"data": split(TRAIN), "val_data": split(VAL), "loss": F.cross_entropy, "tune": tuning}


def unlabelled():
    return {"calibration": split(slice(512))[0], "task": "classification"}


JOBS = {
    "bayesian": lambda: (dense, labelled(0)),
    "tuned": lambda: (dense, labelled(16) | {"max_bytes": 800}),
    "cnn": lambda: (cnn, unlabelled() | {"max_bytes": 1900}),
    "transformer": lambda: (Transformer, unlabelled() | {"max_bytes": 8000, "weights_only": True}),
    "firmware": lambda: (cnn, labelled(3, lr=0.1) | {"max_flash": 3600, "max_ram": 1500}),
}


@torch.no_grad()
def result(name):
    """The file's length, and its loss on images that the job has not seen."""
    (build, options), (x, y) = JOBS[name](), split(SCORED)
    small = bcdl.compress(trained(build), x[:1], **options)
    net = small.load_into(build()) if small.weights_only else small.to_torch()
    return small.nbytes, F.cross_entropy(net.eval()(x), y).item()


def train(build, steps=2500):
    torch.manual_seed(0)
    net, (x, y) = build(), split(slice(50_000))
    optimiser = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=steps)
    for rows in torch.randint(len(x), (steps, 96)):
        loss = F.cross_entropy(net(x[rows]), y[rows])
        optimiser.zero_grad()
        (loss + bcdl.kl(net) / len(x) if build is dense else loss).backward()
        optimiser.step()
        schedule.step()
        if build is dense:
            bcdl.constrain(net)
    save_file(net.state_dict(), weights_of(build))


if __name__ == "__main__":
    if sys.argv[1:] == ["train"]:
        for build in (dense, cnn, Transformer):
            if not weights_of(build).exists():
                train(build)
    else:
        for name in sys.argv[1:] or JOBS:
            print(name, *result(name))

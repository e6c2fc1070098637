"""The complete MNIST, which ships with the package (see MNIST-CREDIT.txt)."""

from pathlib import Path

import numpy as np

from bcdl.data.dataset import Dataset
from bcdl.data.labels import Targets
from bcdl.data.splits import assemble, divide
from bcdl.graph.program import Signature
from bcdl.tasks.task import Task


def load(val_size: float = 5000, limit: int | None = None) -> Dataset:
    with np.load(Path(__file__).with_name("mnist.npz")) as file:
        inputs = {split: file[f"x_{split}"] for split in ("train", "test")}
        targets = Targets({split: file[f"y_{split}"] for split in inputs}, Task(), 10)
    signature = Signature((28, 28), "grey", pixels=True)
    return assemble(inputs, targets, signature, divide(targets, val_size), limit)
